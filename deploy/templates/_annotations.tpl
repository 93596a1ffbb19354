{{/* The tables from which admission.yaml is made. tests/e2e/admission.rs holds them to the manager's parsers. */}}

{{/* The kinds that are checked, by the names that messages use. Each is checked if one of its APIs is served. */}}
{{- define "machinist.annotations.kinds" -}}
MachineClass: {group: machine.sapcloud.io, resource: machineclasses, apis: [gardener, cluster-api, provisioner, nodepool]}
MachineTemplate: {group: machine.sapcloud.io, resource: machinetemplates, apis: [cluster-api]}
Gardener MachineDeployment: {group: machine.sapcloud.io, resource: machinedeployments, apis: [gardener]}
Gardener MachineSet: {group: machine.sapcloud.io, resource: machinesets, apis: [gardener]}
Gardener Machine: {group: machine.sapcloud.io, resource: machines, apis: [gardener]}
Cluster: {group: cluster.x-k8s.io, resource: clusters, apis: [cluster-api]}
Cluster API MachineDeployment: {group: cluster.x-k8s.io, resource: machinedeployments, apis: [cluster-api]}
Cluster API MachineSet: {group: cluster.x-k8s.io, resource: machinesets, apis: [cluster-api]}
Cluster API Machine: {group: cluster.x-k8s.io, resource: machines, apis: [cluster-api]}
MachineHealthCheck: {group: cluster.x-k8s.io, resource: machinehealthchecks, apis: [cluster-api]}
Provisioner: {group: karpenter.sh, resource: provisioners, apis: [provisioner]}
karpenter.sh Machine: {group: karpenter.sh, resource: machines, apis: [provisioner]}
NodePool: {group: karpenter.sh, resource: nodepools, apis: [nodepool]}
NodeClaim: {group: karpenter.sh, resource: nodeclaims, apis: [nodepool]}
NodeClass: {group: machinist.dev, resource: nodeclasses, apis: [nodepool]}
Infrastructure: {group: extensions.gardener.cloud, resource: infrastructures, apis: [openstack]}
ControlPlane: {group: extensions.gardener.cloud, resource: controlplanes, apis: [openstack]}
Worker: {group: extensions.gardener.cloud, resource: workers, apis: [openstack]}
CapacityBuffer: {group: autoscaling.x-k8s.io, resource: capacitybuffers, apis: [gardener, cluster-api, provisioner, nodepool]}
Node: {group: "", resource: nodes, apis: [gardener, cluster-api, provisioner, nodepool]}
{{- end -}}

{{/* The fields that hold annotations for another object: the kinds with that field, and the kind that each passes it to. */}}
{{- define "machinist.annotations.templates" -}}
spec.template.metadata.annotations:
  Gardener MachineDeployment: Gardener Machine
  Gardener MachineSet: Gardener Machine
  Cluster API MachineDeployment: Cluster API Machine
  Cluster API MachineSet: Cluster API Machine
  NodePool: NodeClaim
spec.template.spec.nodeTemplate.metadata.annotations: {Gardener MachineDeployment: Node, Gardener MachineSet: Node}
spec.nodeTemplate.metadata.annotations: {Gardener Machine: Node}
template.spec.nodeTemplate.metadata.annotations: {MachineTemplate: Node}
spec.annotations: {Provisioner: karpenter.sh Machine}
spec.provider.metadata.annotations: {Provisioner: MachineClass}
{{- end -}}

{{/* Each key once, with the kinds on which it is read. `checked` gives a key's format, and `known` takes any value. */}}
{{- define "machinist.annotations.keys" -}}
{{- $machines := "Gardener Machine, Cluster API Machine, karpenter.sh Machine, NodeClaim" -}}
{{- $deployments := "Gardener MachineDeployment, Cluster API MachineDeployment" -}}
{{- $sets := "Gardener MachineSet, Cluster API MachineSet" -}}
- kinds: [Gardener MachineDeployment, Cluster, {{ $machines }}]
  checked: {machinist/protect: mark}
- kinds: [Node, {{ $machines }}, {{ $sets }}, {{ $deployments }}, Provisioner, NodePool]
  checked: {machinist/discard-local-volumes: boolean}
- kinds: [Node, {{ $machines }}]
  checked: {machinist/restart: boolean}

- kinds: [CapacityBuffer]
  checked: {machinist/schedule: schedule}
- kinds: [{{ $deployments }}, NodePool]
  checked: {machinist/size-schedule: sizeSchedule}
- kinds: [CapacityBuffer, {{ $deployments }}, NodePool]
  checked: {machinist/schedule-lead: lead}
- kinds: [CapacityBuffer, {{ $deployments }}, Provisioner, NodePool]
  checked: {machinist/time-zone: timeZone}

- kinds: [{{ $deployments }}, Cluster API MachineSet]
  checked:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: size
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: size
- kinds: [{{ $deployments }}]
  checked:
    {{- range list "cpu" "memory" "ephemeral-disk" "maxPods" "gpu-count" }}
    capacity.cluster-autoscaler.kubernetes.io/{{ . }}: quantity
    {{- end }}
    capacity.cluster-autoscaler.kubernetes.io/labels: labels
    capacity.cluster-autoscaler.kubernetes.io/taints: taints
    {{- range $flag, $format := dict
      "scale-down-utilization-threshold" "fraction"
      "scale-down-gpu-utilization-threshold" "fraction"
      "scale-down-unneeded-time" "optionalDuration"
      "scale-down-unready-time" "optionalDuration"
      "max-node-startup-time" "optionalDuration"
      "max-node-provision-time" "timeout"
    }}
    autoscaler.gardener.cloud/{{ $flag }}: {{ $format }}
    cluster.x-k8s.io/autoscaling-options-{{ replace "-" "" $flag }}: {{ $format }}
    {{- end }}
  known: [machinist/autoscaling]
- kinds: [{{ $deployments }}, Provisioner, NodePool]
  known: [machinist/learned]

- kinds: [Gardener MachineDeployment]
  checked:
    machinist/roll-on-class-edit: mark
    node.machine.sapcloud.io/trigger-deletion-by-mcm: machines
- kinds: [Gardener MachineDeployment, Gardener MachineSet, Gardener Machine]
  checked: {node.machine.sapcloud.io/effective-creation-timeout: duration}
- kinds: [Gardener Machine]
  checked: {machinepriority.machine.sapcloud.io: integer}
  known: [machinist/class-hash, machinist/updating-to, machinist/prioritised, machinist/preserved-until]
- kinds: [Gardener Machine, Node]
  checked: {node.machine.sapcloud.io/preserve: preserve}

- kinds: [Cluster API MachineDeployment]
  checked: {machinist/progress-deadline: timeout, machinist/revision-history-limit: limit}
  known: [machinist/dismissed, machinist/taken]
- kinds: [Cluster API MachineSet]
  known: [machinist/rollout-after]
- kinds: [Cluster API Machine]
  known: [machinist/blueprint, machinist/unhealthy-by, machinist/installation]
- kinds: [Cluster API MachineSet, Cluster API Machine]
  known: [machinist/propagated]
- kinds: [Cluster, Cluster API MachineDeployment, Cluster API MachineSet, Cluster API Machine, MachineHealthCheck]
  known: [machinist/other-controller]

- kinds: [NodePool]
  known: [machinist/adopts]
- kinds: [Provisioner, NodePool]
  checked: {machinist/disruption-budget: budget, machinist/disruption-windows: windows, machinist/paused: mark}
  known: [machinist/observed, machinist/served-from]
- kinds: [karpenter.sh Machine]
  known: [machinist/handed-to]
- kinds: [NodeClaim]
  known: [machinist/adopted]
- kinds: [karpenter.sh Machine, NodeClaim]
  known:
    [machinist/launch, machinist/chosen-labels, machinist/giving-way, machinist/planned-pods, machinist/reserved,
     machinist/move, machinist/replaces, machinist/provider-id, machinist/node-name,
     machinist/pool-discards-local-volumes, machinist/too-small-for]
- kinds: [karpenter.sh Machine, NodeClaim, Node]
  checked: {karpenter.sh/do-not-consolidate: lowerCaseTrue}

- kinds: [{{ $machines }}]
  known: [machinist/ordinal, machinist/vm, machinist/deleted-by, machinist/vm-gone, machinist/volume-pins]
- kinds: [Cluster API Machine, karpenter.sh Machine, NodeClaim]
  known: [machinist/driver-state]
- kinds: [{{ $sets }}, Provisioner, NodePool]
  known: [machinist/next-ordinal]
- kinds: [Node]
  checked: {cluster-autoscaler.kubernetes.io/scale-down-disabled: lowerCaseTrue}
  known: [machinist/sim-update, machinist/draining-since, machinist/making-room]

- kinds: [MachineClass, NodeClass]
  checked:
    machinist/allow-sweep: count
    machinist/ignore-quotas: mark
    machinist/gpu-resource: resource
    machinist/price-per-vcpu: price
    machinist/price-per-gib: price
    machinist/price-per-gpu: price
  # CEL can parse neither YAML nor a regular expression, so the manager alone checks those.
  known:
    [machinist/flavors, machinist/flavor-overrides, machinist/gpu-aliases, machinist/zones, machinist/architecture,
     machinist/security-group-id]
- kinds: [MachineClass]
  known: [machinist/used-by]
- kinds: [MachineClass, Gardener MachineDeployment, Cluster API Machine]
  known: [machinist/made-for]
- kinds: [Infrastructure]
  known: [machinist/security-group-rules]
{{- end -}}

{{/*
What a value must look like. All of it must match `pattern`, and then `rule`, a CEL expression of `value`, must hold.
With `trim`, space around the value is ignored. With `optional`, the value may be empty. With `separators`, it is a
list, and all this applies to each item.
*/}}
{{- define "machinist.annotations.formats" -}}
{{- $space := `[\s\v\x85\pZ]*` -}}
{{- $number := `([0-9]+(\.[0-9]*)?|\.[0-9]+)` -}}
{{- $notNegative := printf `(\+?%s|-(0+(\.0*)?|\.0+))` $number -}}
{{- $exponent := `[eE][-+]?[0-9]+` -}}
{{- $quantity := printf `%s([KMGTPE]i|[numkMGTPE]|%s)?` $notNegative $exponent -}}
{{- $duration := printf `[-+]?(0|(%s(ns|us|µs|μs|ms|s|m|h))+)` $number -}}
{{- $domain := `[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*` -}}
{{- $word := `[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?` -}}
{{- $key := printf `(%s/)?%s` $domain $word -}}
{{- $label := printf `%s(%s=%s(%s)?)?` $key $space $space $word -}}
{{- $day := printf `%s(mon|tue|wed|thu|fri|sat|sun)%s` $space $space -}}
{{- $days := printf `%s(-%s)?` $day $day -}}
{{- $time := `0*((1?[0-9]|2[0-3]):\+?0*[0-5]?[0-9]|24:\+?0+)` -}}
{{- $fields := list -}}
{{- range list `[0-5]?[0-9]` `[01]?[0-9]|2[0-3]` `0?[1-9]|[12][0-9]|3[01]` `0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)` `[0-7]|(?i:sun|mon|tue|wed|thu|fri|sat)` -}}
  {{- $range := printf `([*?]|(%s)(-(%s))?)(/[1-9][0-9]?)?` . . -}}
  {{- $fields = append $fields (printf `%s(,%s)*` $range $range) -}}
{{- end -}}
{{- $span := `([0-9]{1,4}[hm]|[0-9]{1,4}h[0-9]{1,4}m)` -}}
{{- $period := printf `(@(annually|yearly|monthly|weekly|daily|midnight|hourly)|%s)\s+for\s+%s` (join `\s+` $fields) $span -}}
{{- /* No pattern can say that a period is not empty, that its ranges rise, and that its month has its day. */ -}}
{{- $names := `' mon tue wed thu fri sat sun jan feb mar apr may jun jul aug sep oct nov dec'` -}}
{{- $fires := list
  `value.matches(r'for\s+[0hm]*[1-9]')`
  `value.findAll('[0-9]+-[0-9]+').all(span, int(span.split('-')[0]) <= int(span.split('-')[1]))`
  (printf `value.lowerAscii().findAll('[a-z]+-[a-z]+').all(span, span.startsWith('sun') || %s.indexOf(span.split('-')[0]) <= %s.indexOf(span.split('-')[1]))` $names $names)
  `!value.matches(r'(?i)^\S+\s+\S+\s+(3[01]\s+(0?2|feb)|31\s+(0?[469]|11|apr|jun|sep|nov))\s+[*?]\s')`
  | join " && " -}}
schedule:
  expected: periods such as 0 9 * * mon-fri for 8h, separated by semicolons
  pattern: '{{ $period }}'
  rule: {{ toJson $fires }}
  separators: ";\n"
  trim: true
  optional: true
sizeSchedule:
  expected: sizes such as 0 9 * * mon-fri for 8h = 10, separated by semicolons
  pattern: '{{ $period }}\s*=\s*[0-9]{1,6}'
  rule: {{ toJson (print $fires " && int(value.split('=')[1].trim()) <= 100000") }}
  separators: ";\n"
  trim: true
  optional: true
lead:
  expected: a time from 0m to 2h, in hours and minutes
  pattern: '{{ $span }}'
  rule: duration(value) <= duration('2h')
  trim: true
  optional: true
timeZone:
  expected: a time zone such as Europe/Berlin
  pattern: '[-+/\w]+'
  rule: {{ toJson (print "value.lowerAscii() in " (.Files.Get "files/time-zones.txt" | trim | splitList "\n" | toJson)) }}
  trim: true
  optional: true
boolean:
  expected: true or false
  pattern: (?i)true|false
mark:
  expected: true or false
  pattern: (?i)true|false
  optional: true
lowerCaseTrue:
  expected: true, in lower case, or false
  pattern: true|(?i:false)
  optional: true
preserve:
  expected: now, when-failed or false
  pattern: now|when-failed|false|auto-preserved
  optional: true
integer:
  expected: a whole number
  pattern: '[-+]?[0-9]+'
  rule: double(value) >= -9223372036854775808.0 && double(value) <= 9223372036854775807.0
count:
  expected: a count such as 7
  pattern: \+?[0-9]+
  rule: double(value) <= 18446744073709551615.0
limit:
  expected: a count such as 2
  pattern: \+?[0-9]+
  rule: double(value) <= 4294967295.0
  trim: true
  optional: true
size:
  expected: a count from 0 to 100000
  pattern: \+?[0-9]+|-0+
  rule: double(value) <= 100000.0
  trim: true
  optional: true
budget:
  expected: a count such as 2 or a percentage such as 25%
  pattern: \+?[0-9]+%?
  rule: double(value.replace('%', '')) <= 4294967295.0
  trim: true
quantity:
  expected: a quantity such as 4, 500m or 1.5Gi, and not negative
  pattern: '{{ $quantity }}'
  trim: true
  optional: true
fraction:
  expected: a number from 0 to 1
  pattern: '{{ $quantity }}'
  # A quantity with a huge exponent would take the API server long to compare.
  rule: "value.matches('{{ $exponent }}') ? double(value) <= 1.0 : !quantity(value).isGreaterThan(quantity('1'))"
  trim: true
  optional: true
price:
  expected: a price such as 0.025
  pattern: '{{ $notNegative }}([eE][-+]?0*[0-9]{1,5})?'
  rule: double(value) <= 18446744073709.55
  trim: true
  optional: true
duration:
  expected: a duration such as 90s, 1.5h or 2h30m
  pattern: '{{ $duration }}'
optionalDuration:
  expected: a duration such as 90s, 1.5h or 2h30m
  pattern: '{{ $duration }}'
  trim: true
  optional: true
timeout:
  expected: a duration above 0, such as 90s, 1.5h or 2h30m
  pattern: '{{ $duration }}'
  rule: value.matches('^[^-]*[1-9]')
  trim: true
  optional: true
resource:
  expected: a resource name such as nvidia.com/gpu
  pattern: '{{ $key }}'
  trim: true
  optional: true
labels:
  expected: labels such as team=red,example.com/tier=1
  pattern: '{{ $label }}'
  separators: ","
  trim: true
  optional: true
taints:
  expected: taints such as team=red:NoSchedule,spot:NoExecute
  pattern: '{{ $label }}{{ $space }}:{{ $space }}(NoSchedule|PreferNoSchedule|NoExecute)'
  separators: ","
  trim: true
  optional: true
machines:
  expected: Machines as NAME or NAME~TIME, separated by commas
  # A time has many spellings, which all begin with the year.
  pattern: '{{ $domain }}({{ $space }}~{{ $space }}[-+]?[0-9]{4}.+)?'
  separators: ","
  trim: true
  optional: true
windows:
  expected: windows such as 22:00-04:00 or Mon-Fri,Sun 01:00-05:00, separated by semicolons
  pattern: '(?i)({{ $days }}(,{{ $days }})*)?{{ $time }}{{ $space }}-{{ $space }}\+?{{ $time }}'
  separators: ";\n"
  trim: true
  optional: true
{{- end -}}
