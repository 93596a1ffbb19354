---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: provisioner
  name: machines.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: Machine
    plural: machines
    singular: machine
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.node\.kubernetes\.io/instance-type
      name: Type
      type: string
    - jsonPath: .metadata.labels.topology\.kubernetes\.io/zone
      name: Zone
      type: string
    - jsonPath: .status.nodeName
      name: Node
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .metadata.labels.karpenter\.sh/capacity-type
      name: Capacity
      priority: 1
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/provisioner-name
      name: Provisioner
      priority: 1
      type: string
    - jsonPath: .spec.machineTemplateRef.name
      name: Template
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Stage")].reason
      name: Stage
      type: string
    name: v1alpha5
    schema:
      openAPIV3Schema:
        description: A Machine is one VM and the Node on it. Deleting either drains the Node first.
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
            description: What the Node must be like. The cheapest instance type that will do is launched.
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
              machineTemplateRef:
                description: The MachineClass that says how to make the VM.
                properties:
                  apiVersion:
                    description: machine.sapcloud.io/v1alpha1, or left out.
                    type: string
                  kind:
                    description: MachineClass, or left out.
                    type: string
                  name:
                    description: >-
                      A MachineClass, as NAMESPACE/NAME, or as NAME in the manager's first
                      --namespace or else in default.
                    type: string
                required:
                - name
                type: object
              requirements:
                description: >-
                  What the Node's labels must be. Where nothing is said of them, it is on-demand,
                  amd64 and linux.
                items:
                  properties:
                    key:
                      description: The Node's label to look at.
                      maxLength: 317
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    operator:
                      description: >-
                        In and NotIn compare the label with the values, and Gt and Lt with one whole
                        number.
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      type: string
                    values:
                      description: The values for In, NotIn, Gt and Lt.
                      items:
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                        type: string
                      type: array
                  required:
                  - key
                  - operator
                  type: object
                  x-kubernetes-validations:
                  - message: In needs at least one value
                    rule: self.operator != 'In' || has(self.values) && size(self.values) > 0
                  - message: Gt and Lt need exactly one value, a whole number of 0 or more
                    rule: "!(self.operator in ['Gt', 'Lt']) || has(self.values) && size(self.values) == 1 && self.values[0].matches('^[0-9]{1,18}$')"
                maxItems: 128
                type: array
              resources:
                description: What must be allocatable.
                properties:
                  requests:
                    additionalProperties:
                      pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                      x-kubernetes-int-or-string: true
                    default: {}
                    description: By resource, for all of its pods together, those of DaemonSets included.
                    type: object
                type: object
              startupTaints:
                description: >-
                  More of them, which something else removes. The Machine is not initialized
                  until then.
                items:
                  properties:
                    effect:
                      description: NoSchedule, PreferNoSchedule or NoExecute. Empty is NoSchedule.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      - ""
                      maxLength: 16
                      type: string
                    key:
                      description: What a pod's toleration must name.
                      maxLength: 317
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    timeAdded:
                      description: Not applied.
                      format: date-time
                      type: string
                    value:
                      description: What a toleration with the Equal operator must match.
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                type: array
              taints:
                description: Taints that the Node gets when it registers.
                items:
                  properties:
                    effect:
                      description: NoSchedule, PreferNoSchedule or NoExecute. Empty is NoSchedule.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      - ""
                      maxLength: 16
                      type: string
                    key:
                      description: What a pod's toleration must name.
                      maxLength: 317
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    timeAdded:
                      description: Not applied.
                      format: date-time
                      type: string
                    value:
                      description: What a toleration with the Equal operator must match.
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                type: array
            type: object
          status:
            description: What the manager last saw and did.
            properties:
              allocatable:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: An estimate, and then the Node's.
                type: object
              capacity:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: The instance type's, and then the Node's.
                type: object
              conditions:
                description: >-
                  MachineLaunched, MachineRegistered, MachineInitialized and Ready; Stage, which
                  says what is going on; Held, while something outside the Machine stops it;
                  MachineEmpty, MachineExpired and MachineDrifted; and Stays, which says why it is not
                  removed.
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
                    severity:
                      description: Error, Warning or Info, while it is False.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: What the condition is about.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
              nodeName:
                description: The Node, once it has registered.
                type: string
              providerID:
                description: The cloud's name for the VM.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
