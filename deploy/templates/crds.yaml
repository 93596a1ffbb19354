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
{{- /* Buffers are kept where the pods are. */}}
{{- $hasPods := or .Values.target.rbacOnly (not (or .Values.target.none .Values.target.kubeconfigSecret)) }}
{{- if and .Values.crds.install $hasPods (include "machinist.hasPools" .) }}
{{- /* An upgrade adds it only where machinist is the autoscaler, since the name is that of the others' CRD too. */}}
{{- $asked := not .Release.IsUpgrade }}
{{- range list "autoscaler" "provisioner" "nodepool" }}{{ $asked = or $asked (has . $.Values.controllers) }}{{ end }}
{{- range list "provisioners.karpenter.sh" "nodepools.karpenter.sh" }}
{{- $asked = or $asked (dig "metadata" "labels" "machinist/api" "" (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" .)) }}
{{- end }}
{{- $name := "capacitybuffers.autoscaling.x-k8s.io" }}
{{- $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $notes := dig "metadata" "annotations" dict $stored }}
{{- $release := list (get $notes "meta.helm.sh/release-name") (get $notes "meta.helm.sh/release-namespace") }}
{{- if or (and $asked (not $stored)) (deepEqual $release (list .Release.Name .Release.Namespace)) }}
{{ .Files.Get (printf "files/crds/capacity-buffer/%s.yaml" $name) }}
{{- end }}
{{- end }}
