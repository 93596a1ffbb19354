{{- define "machinist.name" -}}
{{- ternary .Release.Name (printf "%s-machinist" .Release.Name) (contains "machinist" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* For what lives outside the release's namespace, where another release may have the same name. */}}
{{- define "machinist.globalName" -}}
{{ include "machinist.name" . }}:{{ .Release.Namespace }}
{{- end -}}

{{- define "machinist.selector" -}}
app.kubernetes.io/name: machinist
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "machinist.labels" -}}
{{ include "machinist.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the root, a suffix for the name, and optionally more labels. */}}
{{- define "machinist.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "machinist.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "machinist.labels" $root | nindent 4 }}
    {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 4 }}{{ end }}{{ end }}
{{- end -}}

{{- define "machinist.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "machinist.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* What the manager's pods and the simulated cloud's have in common. */}}
{{- define "machinist.placement" -}}
{{- $fields := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" -}}
{{- toYaml (set $fields "securityContext" .Values.podSecurityContext) -}}
{{- end -}}

{{/* The namespaces that are served, as a JSON list. "" stands for all. */}}
{{- define "machinist.namespaces" -}}
{{- ternary (list "") (prepend .Values.namespaces .Release.Namespace | uniq) .Values.allNamespaces | toJson -}}
{{- end -}}

{{/* The APIs that are enabled, as a JSON list. */}}
{{- define "machinist.apis" -}}
{{- $implied := ternary (list "gardener" "cluster-api" "openstack" "provisioner" "nodepool") (list) (has "*" .Values.controllers) -}}
{{- concat $implied (without .Values.controllers "*" "autoscaler") | uniq | toJson -}}
{{- end -}}

{{/* Not empty if one of Karpenter's APIs is enabled. */}}
{{- define "machinist.provisions" -}}
{{- $apis := include "machinist.apis" . | fromJsonArray -}}
{{- if or (has "provisioner" $apis) (has "nodepool" $apis) }}true{{ end -}}
{{- end -}}

{{/* Not empty if anything is enabled that adds nodes for pods. */}}
{{- define "machinist.hasPools" -}}
{{- if or (include "machinist.provisions" .) (has "autoscaler" .Values.controllers) }}true{{ end -}}
{{- end -}}

{{/* An upgrade with --reuse-values has no defaults for these. */}}
{{- define "machinist.statusNamespace" -}}
{{ (.Values.autoscaler).statusNamespace | default "kube-system" }}
{{- end -}}

{{- define "machinist.statusName" -}}
{{ (.Values.autoscaler).statusConfigMapName | default "cluster-autoscaler-status" }}
{{- end -}}

{{- define "machinist.simHost" -}}
{{ include "machinist.name" . }}-sim.{{ .Release.Namespace }}.svc
{{- end -}}

{{/* A role and its binding. Takes root, name, rules, account, and a namespace, without which it is cluster-wide. */}}
{{- define "machinist.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $name := printf "%s:%s" (include "machinist.globalName" .root) .name }}
{{- $metadata := dict "name" $name "labels" (include "machinist.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toYaml $metadata | nindent 2 }}
rules: {{ .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
subjects: [{kind: ServiceAccount, name: {{ .account }}, namespace: {{ .root.Release.Namespace | quote }}}]
{{- end }}
