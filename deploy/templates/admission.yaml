{{- /* Two policies over the tables of _annotations.tpl: one refuses bad values, and one warns of stray keys. */}}
{{- /* An upgrade with --reuse-values has no default for the switch. */}}
{{- if and (ne (toString (.Values.admissionPolicies).enabled) "false") (not .Values.target.rbacOnly) }}

{{- /* Unless an API is named, the manager does not serve it on someone else's CRDs. */}}
{{- $kinds := include "machinist.annotations.kinds" . | fromYaml }}
{{- $apis := include "machinist.apis" . | fromJsonArray }}
{{- range $api, $name := dict "gardener" "Gardener Machine" "cluster-api" "Cluster API Machine" "provisioner" "Provisioner" "nodepool" "NodePool" "openstack" "Worker" }}
  {{- $kind := get $kinds $name }}
  {{- $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (print $kind.resource "." $kind.group) }}
  {{- if and $stored (not (dig "metadata" "labels" "machinist/api" "" $stored)) (not (has $api $.Values.controllers)) }}
    {{- $apis = without $apis $api }}
  {{- end }}
{{- end }}
{{- if or .Values.target.none .Values.target.kubeconfigSecret }}{{ $_ := unset $kinds "Node" }}{{ $_ = unset $kinds "CapacityBuffer" }}{{ end }}

{{- /* No rule names a subresource, so statuses, scaling and heartbeats never reach a policy. */}}
{{- $rules := list }}
{{- $names := dict }}
{{- $own := dict }}
{{- range $name, $kind := $kinds }}
  {{- $served := false }}
  {{- range $kind.apis }}{{ $served = or $served (has . $apis) }}{{ end }}
  {{- if $served }}
    {{- /* A kubelet must always be able to register. */}}
    {{- $operations := ternary (list "UPDATE") (list "CREATE" "UPDATE") (eq $name "Node") }}
    {{- $rules = append $rules (dict "apiGroups" (list $kind.group) "apiVersions" (list "*") "resources" (list $kind.resource) "operations" $operations) }}
    {{- $_ := set $names (print $kind.resource "." $kind.group) $name }}
    {{- $_ := set $own $name $name }}
  {{- end }}
{{- end }}
{{- $fields := set (include "machinist.annotations.templates" . | fromYaml) "metadata.annotations" $own }}

{{- $formats := include "machinist.annotations.formats" . | fromYaml }}
{{- $homes := dict }}
{{- $formatOf := dict }}
{{- range $row := include "machinist.annotations.keys" . | fromYamlArray }}
  {{- $formatOf = merge $formatOf ($row.checked | default dict) }}
  {{- range concat (keys ($row.checked | default dict)) ($row.known | default list) }}
    {{- $_ := set $homes . $row.kinds }}
  {{- end }}
{{- end }}

{{- /* A refusal could stall Gardener's own controllers, which machine-controller-manager never refused. */}}
{{- $actions := dict "values" (ternary "Warn" "Deny" (not (empty .Values.takeOver))) "keys" "Warn" }}
{{- range $policy, $action := ternary $actions dict (not (empty $rules)) }}
{{- $name := printf "%s.%s.annotation-%s" (include "machinist.name" $) $.Release.Namespace $policy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{ include "machinist.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ $action }}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{ include "machinist.labels" $ | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      {{- range $rules }}
      - {{ toJson . }}
      {{- end }}
  matchConditions:
    {{- if not $.Values.allNamespaces }}
    # A buffer is served wherever its pods are.
    - name: in-a-served-namespace
      expression: >-
        request.resource.resource == 'capacitybuffers' || !has(request.namespace) ||
        request.namespace in [''] + {{ include "machinist.namespaces" $ }}
    {{- end }}
    - name: not-by-the-managers-account
      expression: request.userInfo.username != 'system:serviceaccount:{{ $.Release.Namespace }}:{{ include "machinist.name" $ }}'
    # A controller copies from a parent, which may have been stored before the policy.
    - name: not-created-by-a-controller
      expression: >-
        oldObject != null || !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))
    - name: of-nodes-only-a-machines-with-new-annotations
      expression: >-
        request.resource.resource != 'nodes' ||
        object.metadata.?annotations.orValue({}) != oldObject.metadata.?annotations.orValue({}) &&
        (object.metadata.?labels[?'node.gardener.cloud/machine-name'].hasValue() ||
        object.metadata.?labels[?'karpenter.sh/provisioner-name'].hasValue() ||
        object.metadata.?labels[?'machinist.dev/nodeclass'].hasValue() ||
        object.metadata.?annotations[?'cluster.x-k8s.io/machine'].hasValue())
    - name: not-another-karpenters
      expression: >-
        !(request.resource.resource in ['nodepools', 'nodeclaims']) ||
        object.spec.?template.?spec.orValue(object.spec).?nodeClassRef.?group.orValue('') == 'machinist.dev'
  variables:
    # The kinds on which each key is read.
    - name: homes
      expression: |-
        {
          {{- range $key, $kinds := $homes }}
          {{ quote $key }}: {{ toJson $kinds }},
          {{- end }}
        }
    - name: kind
      expression: >-
        {{ toJson $names }}[request.resource.resource + '.' + request.resource.group]
    - name: stored
      expression: "oldObject == null ? dyn({}) : oldObject"
    # Whoever changes a field comes to own it, so this finds machinist's writes under any account.
    - name: ownedByMachinist
      expression: >-
        object.metadata.?managedFields.orValue([])
        .filter(entry, entry.manager in ['machinist', 'machinist-rollout', 'machinist-restore'])
        .map(entry, entry.fieldsV1)
    # The annotations that someone else adds or changes in this request, each with the kind that it ends up on.
    - name: changes
      expression: |-
        {{- range $field, $targets := $fields }}
        {{- $path := print "?" (replace "." ".?" $field) }}
        (!(variables.kind in {{ keys $targets | sortAlpha | toJson }}) ? [] : object.{{ $path }}.orValue({})
          .filter(key, variables.stored.{{ $path }}[?key] != object.{{ $path }}[?key])
          .filter(key, !variables.ownedByMachinist.exists(owned, owned[?'f:{{ replace "." "'][?'f:" $field }}'][?('f:' + key)].hasValue()))
          .map(key, {
            'name': '{{ $field }}[' + key + ']',
            'key': string(key),
            'value': string(object.{{ $field }}[key]),
            'kind': {{ toJson $targets }}[variables.kind]
          })) +
        {{- end }}
        []
  {{- if eq $policy "keys" }}
    - name: unknown
      expression: variables.changes.filter(change, change.key.startsWith('machinist/') && !(change.key in variables.homes))
    - name: misplaced
      expression: >-
        variables.changes.filter(change, change.key.startsWith('machinist/') && change.key in variables.homes &&
        !(change.kind in variables.homes[change.key]))
  validations:
    - expression: size(variables.unknown) == 0
      messageExpression: variables.unknown.map(change, change.name + ' is unknown to machinist, and has no effect').join('; ')
    - expression: size(variables.misplaced) == 0
      messageExpression: >-
        variables.misplaced.map(change, change.name + ' has no effect on the ' + change.kind + ', and belongs on: ' +
        variables.homes[change.key].join(', ')).join('; ')
  {{- else }}
    - name: formats
      expression: |-
        {
          {{- range $key, $format := $formatOf }}
          {{ quote $key }}: {{ quote $format }},
          {{- end }}
        }
    - name: read
      expression: variables.changes.filter(change, change.key in variables.formats && change.kind in variables.homes[change.key])
    - name: problems
      expression: |-
        {{- range $name, $format := $formats }}
        {{- $items := "[change.value]" }}
        {{- with $format.separators }}
          {{- $items = printf "change.value.findAll(%q)" (printf "[^%s]+" .) }}
        {{- end }}
        variables.read.filter(change, variables.formats[change.key] == '{{ $name }}' &&
          !{{ $items }}{{ if $format.trim }}.map(item, item.trim()){{ end }}.all(value,
            {{ if $format.optional }}value == '' || {{ end }}value.matches(r'^(?:{{ $format.pattern }})$'){{ with $format.rule }} && ({{ . }}){{ end }}))
          .map(change, change.name + ' must be {{ $format.expected }}') +
        {{- end }}
        []
    {{- $size := "cluster.x-k8s.io/cluster-api-autoscaler-node-group-%s-size" }}
    {{- range list "min" "max" }}
    - name: {{ . }}
      expression: object.metadata.?annotations[?'{{ printf $size . }}'].orValue('').trim()
    {{- end }}
  validations:
    - expression: size(variables.problems) == 0
      messageExpression: variables.problems.join('; ')
    # A maximum of 0 turns autoscaling off, whatever the minimum.
    - expression: >-
        !variables.read.exists(change, variables.formats[change.key] == 'size') ||
        variables.min == '' || int(variables.min) == 0 ||
        variables.max != '' && (int(variables.max) == 0 || int(variables.max) >= int(variables.min))
      messageExpression: >-
        'metadata.annotations[{{ printf $size "max" }}] must be at least the minimum, ' + variables.min
  {{- end }}
{{- end }}
{{- end }}
