{{- if and .Values.sim.enabled (not .Values.target.rbacOnly) }}
{{- if or .Values.target.kubeconfigSecret .Values.driverTLSSecret (hasKey .Values.drivers "sim") }}
  {{- fail "sim.enabled goes with none of target.kubeconfigSecret, driverTLSSecret and drivers.sim" }}
{{- end }}
{{- $name := print (include "machinist.name" .) "-sim" }}
{{- $selector := include "machinist.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "sim") }}

{{- /* The certificates are made once, so that an upgrade changes nothing. */}}
{{- $secrets := dict }}
{{- range $side := list "server" "client" }}
  {{- with lookup "v1" "Secret" $.Release.Namespace (print $name "-" $side) }}{{ $_ := set $secrets $side .data }}{{ end }}
{{- end }}
{{- if ne (len $secrets) 2 }}
  {{- $authority := genCA $name 3650 }}
  {{- range $side := list "server" "client" }}
    {{- $signed := genSignedCert $side nil (list (include "machinist.simHost" $)) 3650 $authority }}
    {{- $data := dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
    {{- $_ := set $secrets $side $data }}
  {{- end }}
{{- end }}
{{- range $side, $data := $secrets }}
---
apiVersion: v1
kind: Secret
{{ include "machinist.metadata" (list $ (print "-sim-" $side)) }}
type: kubernetes.io/tls
data: {{ toYaml $data | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "machinist.metadata" (list . "-sim") }}
{{- if not .Values.target.none }}
{{- range $grant, $namespace := dict "kubelets" "" "heartbeats" "kube-node-lease" }}
  {{- $rules := include (print "machinist.rules." $grant) $ }}
  {{- include "machinist.grant" (dict "root" $ "name" $grant "namespace" $namespace "rules" $rules "account" $name) }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "machinist.metadata" (list . "-sim") }}
spec:
  selector: {{ toYaml $selector | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, protocol: TCP}
---
apiVersion: apps/v1
kind: Deployment
{{ include "machinist.metadata" (list . "-sim") }}
spec:
  # Two would be two clouds.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{ toYaml $selector | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "machinist.placement" . | nindent 6 }}
      containers:
        - name: sim
          {{- include "machinist.image" . | nindent 10 }}
          args:
            - sim
            - serve
            - --listen=0.0.0.0:7070
            - --state=/state/vms.jsonl
            - --tls-client-ca=/tls/ca.crt
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --log-format={{ .Values.log.format }}
            {{- if .Values.target.none }}
            - --target-kubeconfig=none
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: grpc}
            timeoutSeconds: 5
            periodSeconds: 5
          resources: {{ toYaml .Values.sim.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "machinist.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: state, emptyDir: {sizeLimit: 256Mi}}
        - {name: tls, secret: {secretName: {{ $name }}-server}}
{{- end }}
