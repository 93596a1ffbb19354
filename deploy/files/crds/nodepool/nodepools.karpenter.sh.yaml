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
  name: nodepools.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodePool
    plural: nodepools
    singular: nodepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.template.spec.nodeClassRef.name
      name: NodeClass
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    - jsonPath: .status.resources.cpu
      name: CPU
      priority: 1
      type: string
    - jsonPath: .status.resources.memory
      name: Memory
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A NodePool launches the cheapest machines that pending pods need, or keeps a
          fixed number. Deleting it drains and deletes them all.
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
            description: Which machines may be launched, and when they are given back.
            properties:
              disruption:
                default:
                  budgets:
                  - nodes: 10%
                  consolidateAfter: 0s
                  consolidationPolicy: WhenEmptyOrUnderutilized
                description: When nodes are removed or replaced, and how many at once.
                properties:
                  budgets:
                    default:
                    - nodes: 10%
                    description: >-
                      How many nodes may be leaving at once. The smallest budget that is active and
                      has the reason holds.
                    items:
                      properties:
                        duration:
                          description: For how long it is active each time, in hours and minutes.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be hours and minutes, such as 8h or 1h30m
                            rule: >-
                              self.matches('^([0-9]+[hm]|[0-9]+h[0-9]+m)(0s)?$') && duration(self) ==
                              duration(self)
                        nodes:
                          default: 10%
                          description: A count, or a percentage of the pool's nodes that is rounded up.
                          maxLength: 16
                          type: string
                          x-kubernetes-validations:
                          - message: must be a count such as "2", or a percentage up to "100%"
                            rule: self.matches('^((100|[0-9]{1,2})%|[0-9]{1,9})$')
                        reasons:
                          description: The reasons that the budget is for, by default all. Drifted covers expiry too.
                          items:
                            enum:
                            - Underutilized
                            - Empty
                            - Drifted
                            - Unhealthy
                            type: string
                          maxItems: 50
                          type: array
                          x-kubernetes-list-type: set
                        schedule:
                          description: >-
                            When the budget becomes active, as five cron fields or a name such as @daily,
                            in UTC or the NodePool's machinist/time-zone. By default it always is.
                          maxLength: 200
                          type: string
                          x-kubernetes-validations:
                          - message: must be five cron fields, such as "0 9 * * mon-fri", or a name such as @daily
                            rule: >-
                              self.matches('^
                              *(@(annually|yearly|monthly|weekly|daily|midnight|hourly)|([*?]|([0-5]?[0-9])(-([0-5]?[0-9]))?)(/[1-9][0-9]?)?(,([*?]|([0-5]?[0-9])(-([0-5]?[0-9]))?)(/[1-9][0-9]?)?)* +([*?]|([01]?[0-9]|2[0-3])(-([01]?[0-9]|2[0-3]))?)(/[1-9][0-9]?)?(,([*?]|([01]?[0-9]|2[0-3])(-([01]?[0-9]|2[0-3]))?)(/[1-9][0-9]?)?)* +([*?]|(0?[1-9]|[12][0-9]|3[01])(-(0?[1-9]|[12][0-9]|3[01]))?)(/[1-9][0-9]?)?(,([*?]|(0?[1-9]|[12][0-9]|3[01])(-(0?[1-9]|[12][0-9]|3[01]))?)(/[1-9][0-9]?)?)* +([*?]|(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(-(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)))?)(/[1-9][0-9]?)?(,([*?]|(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(-(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)))?)(/[1-9][0-9]?)?)* +([*?]|([0-7]|(?i:sun|mon|tue|wed|thu|fri|sat))(-([0-7]|(?i:sun|mon|tue|wed|thu|fri|sat)))?)(/[1-9][0-9]?)?(,([*?]|([0-7]|(?i:sun|mon|tue|wed|thu|fri|sat))(-([0-7]|(?i:sun|mon|tue|wed|thu|fri|sat)))?)(/[1-9][0-9]?)?)*) *$')
                      type: object
                      x-kubernetes-validations:
                      - message: schedule and duration must be set together
                        rule: has(self.schedule) == has(self.duration)
                    maxItems: 50
                    type: array
                    x-kubernetes-list-type: atomic
                  consolidateAfter:
                    default: 0s
                    description: >-
                      How long a node's pods must not have changed before that. Never keeps empty
                      nodes too.
                    maxLength: 64
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 30s or 1h30m, or Never
                      rule: >-
                        self == 'Never' || self.matches('^([0-9]+[smh])+$') && duration(self) ==
                        duration(self)
                  consolidationPolicy:
                    default: WhenEmptyOrUnderutilized
                    description: >-
                      WhenEmpty removes only empty nodes. WhenEmptyOrUnderutilized also moves pods to
                      lower the price. Balanced does so only where the saving is worth the disturbance.
                    enum:
                    - WhenEmpty
                    - WhenEmptyOrUnderutilized
                    - Balanced
                    type: string
                type: object
              limits:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: >-
                  The most capacity that its machines may have together, by resource. The
                  resource nodes counts the machines. Each counts from when it is planned until it is gone.
                type: object
              replicas:
                description: "Makes the pool static: it keeps this many machines, whatever pods there are."
                format: int32
                maximum: 100000.0
                minimum: 0
                type: integer
              template:
                description: >-
                  What each NodeClaim and its Node are like. An edit that a machine no longer
                  matches replaces it.
                properties:
                  metadata:
                    description: What each NodeClaim and its Node are labelled and annotated with.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Any annotations.
                        type: object
                      labels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                          type: string
                        description: A label that instance types have too is also a requirement.
                        maxProperties: 100
                        type: object
                        x-kubernetes-validations:
                        - message: every key must be that of a label
                          rule: >-
                            self.all(key,
                            key.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                        - message: >-
                            kubernetes.io/hostname and the keys in karpenter.sh are restricted, except for
                            karpenter.sh/capacity-type
                          rule: >-
                            self.all(key, (key == 'karpenter.sh/capacity-type' || key !=
                            'kubernetes.io/hostname' && !key.matches('^[^/]*karpenter[.]sh(/|$)')))
                    type: object
                  spec:
                    description: The spec of each NodeClaim.
                    properties:
                      expireAfter:
                        default: 720h
                        description: How old a machine may get before it is replaced, within the budgets.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 30s or 1h30m, or Never
                          rule: >-
                            self == 'Never' || self.matches('^([0-9]+[smh])+$') && duration(self) ==
                            duration(self)
                      nodeClassRef:
                        description: The NodeClass that says how to make a VM.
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
                        description: >-
                          What each Node's labels must be. Where nothing is said of the capacity type,
                          spot capacity may be bought.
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
                        x-kubernetes-validations:
                        - message: >-
                            kubernetes.io/hostname and the keys in karpenter.sh are restricted, except for
                            karpenter.sh/capacity-type
                          rule: self.all(each, each.key != 'karpenter.sh/nodepool')
                      startupTaints:
                        description: >-
                          Taints that a Node starts with, and that something else removes. Pods need not
                          tolerate them.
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
                        maxItems: 64
                        type: array
                        x-kubernetes-validations:
                        - message: two taints have the same key and effect
                          rule: >-
                            self.all(one, self.exists_one(other, one.key == other.key && one.effect ==
                            other.effect))
                      taints:
                        description: Taints for each Node. Only pods that tolerate them get a machine.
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
                        maxItems: 64
                        type: array
                        x-kubernetes-validations:
                        - message: two taints have the same key and effect
                          rule: >-
                            self.all(one, self.exists_one(other, one.key == other.key && one.effect ==
                            other.effect))
                      terminationGracePeriod:
                        description: >-
                          How long a drain may take before it overrides PodDisruptionBudgets and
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
                    - message: two taints have the same key and effect
                      rule: "!has(self.taints) || !has(self.startupTaints) || self.taints.all(one, self.startupTaints.all(other, one.key != other.key || one.effect != other.effect))"
                required:
                - spec
                type: object
              weight:
                description: >-
                  The pool with the highest weight that can serve a pod does. Among equals the
                  price decides.
                format: int32
                maximum: 100.0
                minimum: 1.0
                type: integer
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: replicas cannot be added or removed later
              rule: has(self.replicas) == has(oldSelf.replicas)
            - message: a NodePool with replicas may limit only nodes
              rule: "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)"
            - message: a NodePool with replicas may have no weight
              rule: "!has(self.replicas) || !has(self.weight)"
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: >-
                  ValidationSucceeded, NodeClassReady and Ready say whether it can be used, and
                  NodeRegistrationHealthy whether its machines join. LaunchesFailing is there while
                  a VM cannot be made.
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
              nodeClassObservedGeneration:
                description: The generation of the NodeClass that the conditions are about.
                format: int64
                type: integer
              nodes:
                default: 0
                description: How many NodeClaims it has that are not being deleted.
                format: int32
                minimum: 0
                type: integer
              resources:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: The capacity of its NodeClaims, which is what counts against the limits.
                type: object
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
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.nodes
      status: {}
