---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: gardener
  name: machinesets.machine.sapcloud.io
spec:
  group: machine.sapcloud.io
  names:
    kind: MachineSet
    plural: machinesets
    shortNames:
    - mcs
    singular: machineset
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.replicas
      name: Desired
      type: integer
    - jsonPath: .status.replicas
      name: Current
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineSet keeps a number of like Machines. A MachineDeployment usually makes
          it.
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
            description: How many machines are wanted, and of what kind.
            properties:
              autoPreserveFailedMachineMax:
                description: How many Failed machines to keep for debugging.
                format: int32
                minimum: 0
                type: integer
              machineClass:
                description: The class to use when the template names none.
                properties:
                  apiGroup:
                    description: The class's API group. It may be left out.
                    type: string
                  kind:
                    description: "MachineClass. It may be left out: a class is found by its name alone."
                    type: string
                  name:
                    description: The name of a MachineClass in the same namespace.
                    type: string
                type: object
              minReadySeconds:
                description: >-
                  How long a machine's Node must have been able to take pods before the machine
                  counts as available.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: The number of machines. If it is left out, there are none.
                format: int32
                minimum: 0
                type: integer
              selector:
                description: >-
                  Which Machines belong to the set. It adopts those without an owner that match,
                  and releases those that stop matching. It must match the template's labels.
                properties:
                  matchExpressions:
                    description: Further requirements, which must all hold.
                    items:
                      properties:
                        key:
                          description: The label to look at.
                          maxLength: 317
                          type: string
                        operator:
                          description: >-
                            In and NotIn compare the label with the values; Exists and DoesNotExist take
                            none.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 256
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-list-type: atomic
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    description: Labels that must all be present, with these values.
                    maxProperties: 64
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              template:
                description: What each new Machine is made from.
                properties:
                  metadata:
                    description: >-
                      Labels, annotations and finalizers for each Machine. In a deployment, a change
                      here replaces the machines.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: The annotations to set.
                        type: object
                      finalizers:
                        description: Finalizers that each new Machine starts with. A Node gets none.
                        items:
                          type: string
                        type: array
                      labels:
                        additionalProperties:
                          maxLength: 63
                          type: string
                        description: The labels to set.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    description: >-
                      The spec of each Machine. In a deployment, another class replaces the machines;
                      the rest changes in place.
                    properties:
                      class:
                        description: The MachineClass that says how to make the VM.
                        properties:
                          apiGroup:
                            description: The class's API group. It may be left out.
                            type: string
                          kind:
                            description: "MachineClass. It may be left out: a class is found by its name alone."
                            type: string
                          name:
                            description: The name of a MachineClass in the same namespace.
                            type: string
                        type: object
                      creationTimeout:
                        description: >-
                          How long making the VM may take, and then how long its Node may take to join,
                          before the Machine is Failed. The default, also for 0s, is the manager's, 20m.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      disableHealthTimeout:
                        description: >-
                          If true, bad health never fails the Machine. It is still given up if its VM is
                          gone, or its Node is deleted.
                        type: boolean
                      drainTimeout:
                        description: >-
                          How long a drain may take before the remaining pods are deleted in spite of
                          their budgets and protections. By default a drain waits for them.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      healthTimeout:
                        description: >-
                          How long a Node may be unhealthy before its Machine is Failed. The default,
                          also for 0s, is the manager's, 10m.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      inPlaceUpdateTimeout:
                        description: >-
                          How long an update in place may take before it counts as failed. The default,
                          also for 0s, is the manager's, 20m.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      machinePreserveTimeout:
                        description: >-
                          How long a preserved Machine is kept for debugging. The default, also for 0s,
                          is the manager's, 96h.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      maxEvictRetries:
                        description: >-
                          How patient a drain is with a pod that cannot be evicted, in steps of 20s.
                          After that the pod is deleted in spite of its disruption budget. By default there is
                          no limit.
                        format: int32
                        minimum: 0
                        type: integer
                      nodeConditions:
                        description: >-
                          Node condition types, separated by commas, that mean bad health unless they are
                          False.
                        type: string
                      nodeTemplate:
                        description: What to keep on the Node. A change needs no new VM.
                        properties:
                          metadata:
                            description: >-
                              Labels and annotations for the Node. One that is taken out here is removed
                              there.
                            properties:
                              annotations:
                                additionalProperties:
                                  type: string
                                description: The annotations to set.
                                type: object
                              finalizers:
                                description: Finalizers that each new Machine starts with. A Node gets none.
                                items:
                                  type: string
                                type: array
                              labels:
                                additionalProperties:
                                  maxLength: 63
                                  type: string
                                description: The labels to set.
                                type: object
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            description: Of a Node's spec, taints and unschedulable are applied.
                            properties:
                              configSource:
                                description: "Not applied: kubelets no longer read their configuration this way."
                                properties:
                                  configMap:
                                    description: The ConfigMap that held a kubelet's configuration.
                                    properties:
                                      kubeletConfigKey:
                                        description: The key that holds the configuration.
                                        type: string
                                      name:
                                        description: The ConfigMap's name.
                                        type: string
                                      namespace:
                                        description: The ConfigMap's namespace.
                                        type: string
                                      resourceVersion:
                                        description: The ConfigMap's resource version.
                                        type: string
                                      uid:
                                        description: The ConfigMap's uid.
                                        type: string
                                    required:
                                    - kubeletConfigKey
                                    - name
                                    - namespace
                                    type: object
                                type: object
                              externalID:
                                description: "Not applied: an older name for the provider ID."
                                type: string
                              podCIDR:
                                description: "Not applied: the cluster gives each Node its pod range."
                                type: string
                              podCIDRs:
                                description: "Not applied: the cluster gives each Node its pod ranges."
                                items:
                                  type: string
                                type: array
                                x-kubernetes-list-type: set
                              providerID:
                                description: "Not applied: a Node's provider ID comes from its cloud."
                                type: string
                              taints:
                                description: Taints for the Node, beside those that others put there.
                                items:
                                  properties:
                                    effect:
                                      description: "What happens to pods without a toleration: NoSchedule, PreferNoSchedule or NoExecute."
                                      enum:
                                      - NoSchedule
                                      - PreferNoSchedule
                                      - NoExecute
                                      type: string
                                    key:
                                      description: What a pod's toleration must name.
                                      type: string
                                    timeAdded:
                                      description: Not applied.
                                      format: date-time
                                      type: string
                                    value:
                                      description: What a toleration with the Equal operator must match.
                                      type: string
                                  required:
                                  - effect
                                  - key
                                  type: object
                                type: array
                                x-kubernetes-list-type: atomic
                              unschedulable:
                                description: If true, the Node is kept cordoned.
                                type: boolean
                            type: object
                        type: object
                      providerID:
                        description: >-
                          The cloud's name for the VM, filled in once it exists. A Machine that has one
                          never gets another VM. It is not copied from a template.
                        type: string
                    type: object
                type: object
            type: object
            x-kubernetes-validations:
            - fieldPath: .selector
              message: "must not be empty: it would select every machine"
              rule: >-
                has(self.selector) && (has(self.selector.matchLabels) &&
                size(self.selector.matchLabels) > 0 || has(self.selector.matchExpressions) &&
                size(self.selector.matchExpressions) > 0)
            - fieldPath: .selector.matchLabels
              message: must match spec.template.metadata.labels
              rule: "!has(self.selector) || !has(self.selector.matchLabels) || self.selector.matchLabels.all(k, has(self.template) && has(self.template.metadata) && has(self.template.metadata.labels) && k in self.template.metadata.labels && self.template.metadata.labels[k] == self.selector.matchLabels[k])"
            - fieldPath: .selector.matchExpressions
              message: must match spec.template.metadata.labels
              rule: "!has(self.selector) || !has(self.selector.matchExpressions) || self.selector.matchExpressions.all(e, (e.operator in ['In', 'Exists']) == (has(self.template) && has(self.template.metadata) && has(self.template.metadata.labels) && e.key in self.template.metadata.labels && (e.operator in ['Exists', 'DoesNotExist'] || has(e.values) && self.template.metadata.labels[e.key] in e.values)))"
            - fieldPath: .selector
              message: "may not use a label that the manager sets: node"
              rule: "!has(self.selector) || ![\"node\"].exists(k, has(self.selector.matchLabels) && k in self.selector.matchLabels || has(self.selector.matchExpressions) && self.selector.matchExpressions.exists(e, e.key == k))"
            - fieldPath: .template.spec.class.name
              message: must name a MachineClass
              rule: >-
                has(self.template) && has(self.template.spec) && has(self.template.spec.class)
                && has(self.template.spec.class.name) && self.template.spec.class.name != '' ||
                has(self.machineClass) && has(self.machineClass.name) && self.machineClass.name !=
                ''
          status:
            description: What the manager last saw and did.
            properties:
              autoPreserveFailedMachineCount:
                description: How many of those the set itself chose to keep.
                format: int32
                minimum: 0
                type: integer
              availableReplicas:
                default: 0
                description: The machines that have been ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              failedMachines:
                description: The machines whose last operation failed, up to 50.
                items:
                  properties:
                    lastOperation:
                      description: The operation that failed.
                      properties:
                        description:
                          description: What happened, or what is being waited for.
                          type: string
                        errorCode:
                          description: >-
                            The kind of failure, as a gRPC code such as ResourceExhausted, Unauthenticated
                            or Unavailable.
                          type: string
                        lastUpdateTime:
                          description: When this last changed.
                          format: date-time
                          type: string
                        state:
                          description: Processing, Successful or Failed.
                          type: string
                        type:
                          description: The kind of operation, such as Create or Delete.
                          type: string
                      type: object
                    name:
                      description: The Machine's name.
                      type: string
                    ownerRef:
                      description: The name of the MachineSet that owns it.
                      type: string
                    providerID:
                      description: The cloud's name for its VM, if it has one.
                      type: string
                  type: object
                type: array
              fullyLabeledReplicas:
                default: 0
                description: The machines that have every label of the template.
                format: int32
                minimum: 0
                type: integer
              lastOperation:
                description: The set's last creation or deletion of machines, or what it waits for.
                properties:
                  description:
                    description: What happened, or what is being waited for.
                    type: string
                  errorCode:
                    description: >-
                      The kind of failure, as a gRPC code such as ResourceExhausted, Unauthenticated
                      or Unavailable.
                    type: string
                  lastUpdateTime:
                    description: When this last changed.
                    format: date-time
                    type: string
                  state:
                    description: Processing, Successful or Failed.
                    type: string
                  type:
                    description: The kind of operation, such as Create or Delete.
                    type: string
                type: object
              machineSetCondition:
                description: >-
                  ReplicaFailure is present while the spec is invalid, or machines cannot be
                  created or deleted. Frozen is present while the set has far too many machines.
                items:
                  properties:
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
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
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              preservedFailedReplicas:
                description: The Failed machines that are kept for debugging.
                format: int32
                minimum: 0
                type: integer
              readyReplicas:
                default: 0
                description: The machines whose Nodes can take pods.
                format: int32
                minimum: 0
                type: integer
              replicas:
                default: 0
                description: All of the set's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
