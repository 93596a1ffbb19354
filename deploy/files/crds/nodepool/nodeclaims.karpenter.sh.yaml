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
  name: nodeclaims.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeClaim
    plural: nodeclaims
    singular: nodeclaim
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.node\.kubernetes\.io/instance-type
      name: Type
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/capacity-type
      name: Capacity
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
    - jsonPath: .status.imageID
      name: ImageID
      priority: 1
      type: string
    - jsonPath: .status.providerID
      name: ID
      priority: 1
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/nodepool
      name: NodePool
      priority: 1
      type: string
    - jsonPath: .spec.nodeClassRef.name
      name: NodeClass
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Drifted")].status
      name: Drifted
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Stage")].reason
      name: Stage
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A NodeClaim is one VM and the Node on it. Deleting either drains the Node first.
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
              expireAfter:
                default: 720h
                description: >-
                  How old it may get before its NodePool replaces it. Without a NodePool it then
                  goes once it is empty.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 30s or 1h30m, or Never
                  rule: >-
                    self == 'Never' || self.matches('^([0-9]+[smh])+$') && duration(self) ==
                    duration(self)
              nodeClassRef:
                description: The NodeClass that says how to make the VM.
                properties:
                  group:
                    description: >-
                      machinist.dev. An object with any other group is left to the Karpenter that
                      serves it.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[^/]*$
                    type: string
                  kind:
                    description: NodeClass.
                    maxLength: 63
                    minLength: 1
                    type: string
                  name:
                    description: The name of the class.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - group
                - kind
                - name
                type: object
                x-kubernetes-validations:
                - message: nodeClassRef.group is immutable
                  rule: self.group == oldSelf.group
                - message: nodeClassRef.kind is immutable
                  rule: self.kind == oldSelf.kind
                - message: the only kind of machinist.dev is NodeClass
                  rule: self.group != 'machinist.dev' || self.kind == 'NodeClass'
              requirements:
                description: What the Node's labels must be.
                items:
                  properties:
                    key:
                      description: The Node's label to look at.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    minValues:
                      description: >-
                        A machine is launched only if the instance types that would do for its pods
                        have this many different values.
                      format: int32
                      maximum: 50.0
                      minimum: 1.0
                      type: integer
                    operator:
                      description: >-
                        In and NotIn compare the label with the values, and Gt, Lt, Gte and Lte with
                        one whole number.
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                      type: string
                    values:
                      description: The values to compare with.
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
                  - message: >-
                      kubernetes.io/hostname and the keys in karpenter.sh are restricted, except for
                      karpenter.sh/capacity-type
                    rule: >-
                      self.key == 'karpenter.sh/nodepool' || (self.key ==
                      'karpenter.sh/capacity-type' || self.key != 'kubernetes.io/hostname' &&
                      !self.key.matches('^[^/]*karpenter[.]sh(/|$)'))
                  - message: In needs at least one value
                    rule: self.operator != 'In' || has(self.values) && size(self.values) > 0
                  - message: Gt, Lt, Gte and Lte need exactly one value, a whole number of 0 or more
                    rule: "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1 && self.values[0].matches('^[0-9]{1,18}$')"
                  - message: In needs at least as many values as minValues
                    rule: >-
                      self.operator != 'In' || !has(self.minValues) || has(self.values) &&
                      size(self.values) >= self.minValues
                maxItems: 100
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
                  More of them, which something else removes. The NodeClaim is not initialized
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
              terminationGracePeriod:
                description: >-
                  How long its drain may take before it overrides PodDisruptionBudgets and
                  do-not-disrupt. By default it never does.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 30s or 1h30m
                  rule: self.matches('^([0-9]+[smh])+$') && duration(self) == duration(self)
            required:
            - nodeClassRef
            - requirements
            type: object
            x-kubernetes-validations:
            - message: spec is immutable
              rule: self == oldSelf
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
                description: "Karpenter's conditions, and ours: Stage, which says what is going on; Held, while something outside the NodeClaim stops it; Empty and Expired; and Stays, which says why it is not removed."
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
              imageID:
                description: The image that the VM was made from, if its driver says.
                type: string
              lastPodEventTime:
                description: >-
                  When a pod had last come or gone, as of the last change of a condition about
                  its removal.
                format: date-time
                type: string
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
