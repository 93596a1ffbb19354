{{- $account := include "machinist.name" . }}
apiVersion: v1
kind: ServiceAccount
{{ include "machinist.metadata" (list . "") }}

{{- /* Each grant is a name, and the namespace that it holds in. */}}
{{- $grants := list }}
{{- if not .Values.target.rbacOnly }}
  {{- $grants = list (list "cluster" "") (list "lease" .Release.Namespace) }}
  {{- range $namespace := include "machinist.namespaces" . | fromJsonArray }}
    {{- range include "machinist.apis" $ | fromJsonArray }}
      {{- $grants = append $grants (list . $namespace) }}
    {{- end }}
    {{- $grants = append $grants (list "instance-types" $namespace) }}
  {{- end }}
  {{- if include "machinist.provisions" . }}
    {{- $grants = append $grants (list "events" "default") }}
  {{- end }}
  {{- range uniq .Values.secretNamespaces }}
    {{- $grants = append $grants (list "secrets" .) }}
  {{- end }}
{{- end }}
{{- if or .Values.target.rbacOnly (not (or .Values.target.none .Values.target.kubeconfigSecret)) }}
  {{- $grants = concat $grants (list (list "nodes" "") (list "tokens" "kube-system")) }}
  {{- if include "machinist.apis" . | fromJsonArray | has "nodepool" }}
    {{- $grants = concat $grants (list (list "cluster-info" "kube-public") (list "cloud-controller" "kube-system")) }}
  {{- end }}
  {{- if has "autoscaler" .Values.controllers }}
    {{- $grants = append $grants (list "autoscaler" (include "machinist.statusNamespace" .)) }}
  {{- end }}
{{- end }}

{{- range $grants }}
  {{- $rules := include (print "machinist.rules." (first .)) $ }}
  {{- include "machinist.grant" (dict "root" $ "name" (first .) "namespace" (last .) "rules" $rules "account" $account) }}
{{- end }}
