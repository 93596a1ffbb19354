{{- /* Templates rather than Helm's crds/ folder, which can be neither selected from nor upgraded. */}}
{{- if and .Values.crds.install (not .Values.target.rbacOnly) }}
{{- range $api := include "machinist.apis" . | fromJsonArray }}
{{- range $path, $_ := $.Files.Glob (printf "files/crds/%s/*.yaml" $api) }}
{{- $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (base $path | trimSuffix ".yaml") }}
{{- $notes := dig "metadata" "annotations" dict $stored }}
{{- $release := list (get $notes "meta.helm.sh/release-name") (get $notes "meta.helm.sh/release-namespace") }}
{{- if or (not $stored) (deepEqual $release (list $.Release.Name $.Release.Namespace)) }}
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
