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
  name: machinedeployments.machine.sapcloud.io
spec:
  group: machine.sapcloud.io
  names:
    kind: MachineDeployment
    plural: machinedeployments
    shortNames:
    - mcd
    singular: machinedeployment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .spec.replicas
      name: Desired
      type: integer
    - jsonPath: .status.updatedReplicas
      name: Up-to-date
      type: integer
    - jsonPath: .status.availableReplicas
      name: Available
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineDeployment keeps a pool of Machines, and replaces them in steps when
          its template changes.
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
            description: How many machines are wanted, of what kind, and how to get there.
            properties:
              autoPreserveFailedMachineMax:
                description: How many Failed machines to keep for debugging.
                format: int32
                minimum: 0
                type: integer
              minReadySeconds:
                description: >-
                  How long a machine's Node must have been able to take pods before the machine
                  counts as available.
                format: int32
                minimum: 0
                type: integer
              paused:
                description: If true, no rollout or rollback starts or goes on. Scaling still works.
                type: boolean
              progressDeadlineSeconds:
                description: >-
                  How long a rollout may go without progress before the Progressing condition
                  turns False. Nothing is undone. By default there is no deadline.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: The number of machines. If it is left out, there are none.
                format: int32
                minimum: 0
                type: integer
              revisionHistoryLimit:
                description: How many old, empty MachineSets to keep for rollbacks. By default all are kept.
                format: int32
                minimum: 0
                type: integer
              rollbackTo:
                description: Set this to go back to an earlier template. The manager then clears it.
                properties:
                  revision:
                    description: >-
                      The revision to go back to, as its MachineSet's
                      deployment.kubernetes.io/revision annotation gives it. 0, or none, is the one before the newest.
                    format: int64
                    minimum: 0
                    type: integer
                type: object
              selector:
                description: Which MachineSets belong to the deployment. It must match the template's labels.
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
              strategy:
                default: {}
                description: How old machines are replaced by new ones.
                properties:
                  inPlaceUpdate:
                    description: The bounds of an InPlaceUpdate.
                    properties:
                      maxSurge:
                        description: "How many new VMs an Auto update may make, each of which replaces an old one: a count, or a percentage that rounds up. The default is 0."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                      maxUnavailable:
                        description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down. The default is 1."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                      orchestrationType:
                        description: "Who picks the next Node to update: the manager (Auto, the default) or the user (Manual)."
                        enum:
                        - Auto
                        - Manual
                        type: string
                    type: object
                  rollingUpdate:
                    default: {}
                    description: The bounds of a RollingUpdate.
                    properties:
                      maxSurge:
                        default: 1
                        description: "How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                      maxUnavailable:
                        default: 1
                        description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                  type:
                    default: RollingUpdate
                    description: >-
                      RollingUpdate replaces a few machines at a time. Recreate deletes all the old
                      ones before it makes any. InPlaceUpdate keeps the VMs, and has an agent on each
                      Node update it.
                    enum:
                    - RollingUpdate
                    - Recreate
                    - InPlaceUpdate
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .rollingUpdate
                  message: maxSurge and maxUnavailable may not both be 0
                  rule: "!has(self.type) || self.type != 'RollingUpdate' || !(self.rollingUpdate.maxSurge in [dyn(0), dyn('0%')] && self.rollingUpdate.maxUnavailable in [dyn(0), dyn('0%')])"
              template:
                description: What each machine is made from.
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
            required:
            - template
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
              message: "may not use a label that the manager sets: node, machine-template-hash"
              rule: "!has(self.selector) || ![\"node\", \"machine-template-hash\"].exists(k, has(self.selector.matchLabels) && k in self.selector.matchLabels || has(self.selector.matchExpressions) && self.selector.matchExpressions.exists(e, e.key == k))"
            - fieldPath: .template.spec.class.name
              message: must name a MachineClass
              rule: >-
                has(self.template) && has(self.template.spec) && has(self.template.spec.class)
                && has(self.template.spec.class.name) && self.template.spec.class.name != ''
          status:
            description: What the manager last saw.
            properties:
              availableReplicas:
                default: 0
                description: The machines that have been ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              collisionCount:
                description: >-
                  How often the name for a new MachineSet was already taken. It goes into the
                  next name.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: >-
                  Available says whether enough machines are available, and Progressing how the
                  rollout is going. ReplicaFailure is present while the spec is invalid, or machines
                  cannot be created or deleted. Protected is present while the machinist/protect
                  annotation holds up a deletion, Frozen while a set has far too many machines, and
                  ClassEdited while machines predate an edit of their class.
                items:
                  properties:
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                    lastUpdateTime:
                      description: >-
                        When its reason last changed. For Progressing it is the last progress, which
                        the deadline counts from.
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
                description: All of the deployment's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
              unavailableReplicas:
                default: 0
                description: The machines that the sets are asked for, less the available ones.
                format: int32
                minimum: 0
                type: integer
              updatedReplicas:
                default: 0
                description: The machines made from the current template.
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
