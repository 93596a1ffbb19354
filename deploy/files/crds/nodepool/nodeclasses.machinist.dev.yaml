---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: nodepool
  name: nodeclasses.machinist.dev
spec:
  group: machinist.dev
  names:
    categories:
    - karpenter
    kind: NodeClass
    plural: nodeclasses
    singular: nodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.machineClassRef.name
      name: MachineClass
      type: string
    - jsonPath: .status.instanceTypeCount
      name: Types
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A NodeClass says how the VMs of NodePools and NodeClaims are made. It cannot go
          while a NodeClaim uses it.
        properties:
          apiVersion:
            description: The API group and version.
            type: string
          kind:
            description: The kind of object.
            type: string
          metadata:
            type: object
          spec:
            description: >-
              How VMs are made, and how their kubelets are set up. An edit replaces the
              NodeClaims that no longer match.
            properties:
              kubelet:
                description: >-
                  Settings that the kubelet gets through the user data, and that decide what is
                  allocatable.
                properties:
                  clusterDNS:
                    description: The IP addresses of the cluster's DNS servers.
                    items:
                      pattern: ^[0-9a-fA-F.:]+$
                      type: string
                    type: array
                  containerRuntime:
                    description: >-
                      What <<CONTAINER_RUNTIME>> in the user data stands for. The default is
                      containerd.
                    pattern: ^[-A-Za-z0-9_./:]*$
                    type: string
                  cpuCFSQuota:
                    description: Whether CPU limits are enforced.
                    type: boolean
                  evictionHard:
                    additionalProperties:
                      maxLength: 64
                      pattern: >-
                        ^(([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?|(100([.]0*)?|[0-9]{1,2}([.][0-9]*)?|[.][0-9]+)%)$
                      type: string
                    description: >-
                      By signal, the quantity or percentage at which pods are evicted at once. A
                      signal that is not listed keeps the kubelet's default.
                    maxProperties: 6
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys must be among memory.available, nodefs.available, nodefs.inodesFree,
                        imagefs.available, imagefs.inodesFree, pid.available
                      rule: >-
                        self.all(key, key in ["memory.available", "nodefs.available",
                        "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree", "pid.available"])
                  evictionMaxPodGracePeriod:
                    description: The most seconds that a pod gets to end after a soft eviction.
                    format: int32
                    type: integer
                  evictionSoft:
                    additionalProperties:
                      maxLength: 64
                      pattern: >-
                        ^(([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?|(100([.]0*)?|[0-9]{1,2}([.][0-9]*)?|[.][0-9]+)%)$
                      type: string
                    description: >-
                      Those at which pods are evicted after a grace period. They do not lower what is
                      allocatable.
                    maxProperties: 6
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys must be among memory.available, nodefs.available, nodefs.inodesFree,
                        imagefs.available, imagefs.inodesFree, pid.available
                      rule: >-
                        self.all(key, key in ["memory.available", "nodefs.available",
                        "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree", "pid.available"])
                  evictionSoftGracePeriod:
                    additionalProperties:
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    description: That grace period, for each signal of evictionSoft.
                    maxProperties: 6
                    type: object
                  imageGCHighThresholdPercent:
                    description: >-
                      The disk usage at which images are collected. The default is 85, or 5 above the
                      low threshold.
                    format: int32
                    maximum: 100.0
                    minimum: 0
                    type: integer
                  imageGCLowThresholdPercent:
                    description: >-
                      The disk usage at which that stops. The default is 80, or 5 below the high
                      threshold.
                    format: int32
                    maximum: 100.0
                    minimum: 0
                    type: integer
                  kubeReserved:
                    additionalProperties:
                      pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                      x-kubernetes-int-or-string: true
                    description: Those that are kept for the kubelet and the container runtime.
                    maxProperties: 4
                    type: object
                    x-kubernetes-validations:
                    - message: the keys must be among cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu", "memory", "ephemeral-storage", "pid"])
                    - message: no amount may be negative
                      rule: "self.all(key, type(self[key]) == int ? self[key] >= 0 : !self[key].startsWith('-'))"
                  maxPods:
                    description: The most pods on a Node. 0 is the default, which is the instance type's.
                    format: int32
                    minimum: 0
                    type: integer
                  podsPerCore:
                    description: If above 0, the most pods for each core.
                    format: int32
                    minimum: 0
                    type: integer
                  systemReserved:
                    additionalProperties:
                      pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                      x-kubernetes-int-or-string: true
                    description: >-
                      The cpu, memory, ephemeral-storage and pid that are kept for the operating
                      system.
                    maxProperties: 4
                    type: object
                    x-kubernetes-validations:
                    - message: the keys must be among cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu", "memory", "ephemeral-storage", "pid"])
                    - message: no amount may be negative
                      rule: "self.all(key, type(self[key]) == int ? self[key] >= 0 : !self[key].startsWith('-'))"
                type: object
                x-kubernetes-validations:
                - message: evictionSoft and evictionSoftGracePeriod must have the same keys
                  rule: >-
                    (!has(self.evictionSoft) || self.evictionSoft.all(key,
                    has(self.evictionSoftGracePeriod) && key in self.evictionSoftGracePeriod)) &&
                    (!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(key, has(self.evictionSoft) && key
                    in self.evictionSoft))
                - message: imageGCHighThresholdPercent must be above imageGCLowThresholdPercent
                  rule: "(has(self.imageGCHighThresholdPercent) ? self.imageGCHighThresholdPercent : 100) > (has(self.imageGCLowThresholdPercent) ? self.imageGCLowThresholdPercent : 0)"
              machineClassRef:
                description: >-
                  The MachineClass whose driver makes the VMs. The instance type and the zone are
                  chosen for each machine.
                properties:
                  name:
                    description: The name of the MachineClass.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  namespace:
                    description: By default the manager's first --namespace, or else default.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
            required:
            - machineClassRef
            type: object
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: Ready says whether VMs can be made.
                items:
                  properties:
                    lastTransitionTime:
                      description: When its status or its reason last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the object that it is about.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: What the condition is about.
                      type: string
                  required:
                  - lastTransitionTime
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              instanceTypeCount:
                description: How many instance types the driver offers.
                format: int32
                minimum: 0
                type: integer
              instanceTypes:
                description: The cheapest 200 of them, the cheapest first.
                items:
                  properties:
                    architecture:
                      default: ""
                      description: The value of the label kubernetes.io/arch.
                      type: string
                    capacity:
                      additionalProperties:
                        pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                        x-kubernetes-int-or-string: true
                      default: {}
                      description: What a VM has, before the kubelet reserves anything.
                      type: object
                    capacityTypes:
                      default: []
                      description: "How it is offered: on-demand, spot or reserved."
                      items:
                        type: string
                      type: array
                    name:
                      default: ""
                      description: The value of the label node.kubernetes.io/instance-type.
                      type: string
                    price:
                      default: ""
                      description: The driver's lowest price of an hour, before any NodeOverlay.
                      type: string
                    zones:
                      default: []
                      description: Where it is offered.
                      items:
                        type: string
                      type: array
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name must have at most 63 characters, since it becomes a label
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
