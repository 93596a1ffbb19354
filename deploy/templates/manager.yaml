{{- if and .Values.target.none .Values.target.kubeconfigSecret }}
  {{- fail "set target.none or target.kubeconfigSecret, not both" }}
{{- end }}
{{- if not .Values.target.rbacOnly }}
{{- $name := include "machinist.name" . }}
{{- $selector := include "machinist.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "manager") }}
{{- $tlsSecret := ternary (print $name "-sim-client") .Values.driverTLSSecret .Values.sim.enabled }}
{{- $sidecars := dict }}
{{- range $driver, $settings := .Values.drivers }}
  {{- if $settings.image }}{{ $_ := set $sidecars $driver $settings }}{{ end }}
{{- end }}

{{- $env := list }}
{{- with .Values.proxy }}
  {{- if .http }}{{ $env = append $env (dict "name" "HTTP_PROXY" "value" (replace "$" "$$" .http)) }}{{ end }}
  {{- if .https }}{{ $env = append $env (dict "name" "HTTPS_PROXY" "value" (replace "$" "$$" .https)) }}{{ end }}
  {{- if $env }}
    {{- $direct := list "localhost,127.0.0.1,$(KUBERNETES_SERVICE_HOST),.svc" .noProxy | compact | join "," }}
    {{- $env = append $env (dict "name" "NO_PROXY" "value" $direct) }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "machinist.metadata" (list . "") }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{ toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (dict) $selector .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ merge (dict "kubectl.kubernetes.io/default-container" "manager") .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.hostAliases }}
      hostAliases: {{ toYaml . | nindent 8 }}
      {{- end }}
      {{- include "machinist.placement" . | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toYaml $selector | nindent 14 }}
        {{- end }}
        {{- end }}
      {{- with $sidecars }}
      # They start before the manager and stop after it.
      initContainers:
        {{- range $driver, $settings := . }}
        - name: driver-{{ lower $driver }}
          restartPolicy: Always
          {{- pick $settings "image" "command" "args" "resources" | toYaml | nindent 10 }}
          {{- with concat $env ($settings.env | default list) }}
          env: {{ toYaml . | nindent 12 }}
          {{- end }}
          {{- include "machinist.securityContext" $ | nindent 10 }}
          volumeMounts:
            - {name: sockets, mountPath: /run/machinist}
            - {name: memory, mountPath: /tmp, subPath: driver-{{ lower $driver }}}
            # Covers the manager's token, for which a driver has no use.
            - {name: nothing, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- end }}
      {{- end }}
      containers:
        - name: manager
          {{- include "machinist.image" . | nindent 10 }}
          args:
            - run
            - --listen=:{{ .Values.metrics.port }}
            - {{ print "--controllers=" (join "," .Values.controllers) | quote }}
            - --leader-elect-resource-name={{ $name }}
            - --leader-elect-resource-namespace={{ .Release.Namespace }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- range include "machinist.namespaces" . | fromJsonArray | compact }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.takeOver }}
            {{- if or .Values.namespaces .Values.allNamespaces }}{{ fail "takeOver serves only the release's namespace" }}{{ end }}
            - --take-over
            {{- end }}
            {{- range .Values.secretNamespaces }}
            - --secret-namespace={{ . }}
            {{- end }}
            {{- if has "autoscaler" .Values.controllers }}
            - --status-namespace={{ include "machinist.statusNamespace" . }}
            - --status-config-map-name={{ include "machinist.statusName" . }}
            {{- end }}
            {{- with .Values.installation }}
            - {{ print "--installation=" . | replace "$" "$$" | quote }}
            {{- end }}
            {{- if .Values.target.none }}
            - --target-kubeconfig=none
            {{- else if .Values.target.kubeconfigSecret }}
            - --target-kubeconfig=/etc/machinist/target/kubeconfig
            {{- end }}
            {{- range $driver, $settings := .Values.drivers }}
            - {{ printf "--driver=%s=%s" $driver $settings.address | quote }}
            {{- end }}
            {{- if .Values.sim.enabled }}
            - --driver=sim={{ include "machinist.simHost" . }}:7070
            {{- end }}
            {{- if $tlsSecret }}
            - --driver-ca=/etc/machinist/drivers/ca.crt
            - --driver-cert=/etc/machinist/drivers/tls.crt
            - --driver-key=/etc/machinist/drivers/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $env }}
          env: {{ toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.metrics.port }}, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          resources: {{ toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "machinist.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: memory, mountPath: /tmp, subPath: manager}
            {{- if $sidecars }}
            - {name: sockets, mountPath: /run/machinist}
            {{- end }}
            {{- if .Values.target.kubeconfigSecret }}
            - {name: target, mountPath: /etc/machinist/target, readOnly: true}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: driver-tls, mountPath: /etc/machinist/drivers, readOnly: true}
            {{- end }}
      volumes:
        # What a driver must have as a file, such as a cloud's private CA, never reaches a disk.
        - {name: memory, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        {{- if $sidecars }}
        - {name: sockets, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: nothing, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- end }}
        {{- with .Values.target.kubeconfigSecret }}
        - {name: target, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $tlsSecret }}
        - {name: driver-tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "machinist.metadata" (list . "") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toYaml $selector | nindent 6 }}
---
apiVersion: v1
kind: Service
{{ include "machinist.metadata" (list . "-metrics" (pick $selector "app.kubernetes.io/component")) }}
spec:
  selector: {{ toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: http, protocol: TCP}
{{- end }}
