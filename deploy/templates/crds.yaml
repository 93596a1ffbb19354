{{- /* Templates rather than Helm's crds/ folder, which can be neither selected from nor upgraded. */}}
{{- if and .Values.crds.install (not .Values.target.rbacOnly) }}
{{- $apis := include "machinist.apis" . | fromJsonArray }}
{{- /* MachineClass and MachineTemplate are among Gardener's. */}}
{{- range $api := ternary (append $apis "gardener" | uniq) $apis (or (has "cluster-api" $apis) (has "provisioner" $apis) (has "nodepool" $apis)) }}
{{- /* These change what `kubectl get machines` means, or take names from Karpenter, so an upgrade adds them only when asked. */}}
{{- $unasked := and $.Release.IsUpgrade (has $api (list "cluster-api" "provisioner" "nodepool")) (not (has $api $.Values.controllers)) }}
{{- /* Cluster API's CRDs all go by that of its Machines, so that a new one reaches an upgrade, and none joins upstream's. */}}
{{- $machines := ternary (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "machines.cluster.x-k8s.io") dict (eq $api "cluster-api") }}
{{- if $machines }}
{{- $unasked = empty (dig "metadata" "labels" "machinist/api" "" $machines) }}
{{- end }}
{{- range $path, $_ := $.Files.Glob (printf "files/crds/%s/*.yaml" $api) }}
{{- $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (base $path | trimSuffix ".yaml") }}
{{- $notes := dig "metadata" "annotations" dict $stored }}
{{- $release := list (get $notes "meta.helm.sh/release-name") (get $notes "meta.helm.sh/release-namespace") }}
{{- if or (not (or $stored $unasked)) (deepEqual $release (list $.Release.Name $.Release.Namespace)) }}
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
