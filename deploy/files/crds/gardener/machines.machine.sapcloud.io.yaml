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
  name: machines.machine.sapcloud.io
spec:
  group: machine.sapcloud.io
  names:
    kind: Machine
    plural: machines
    shortNames:
    - mc
    singular: machine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.currentStatus.phase
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .metadata.labels.node
      name: Node
      type: string
    - jsonPath: .spec.providerID
      name: ProviderID
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A Machine is one VM and the Node on it. Deleting it drains the Node first.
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
            description: Which VM is wanted, and how long each part of its life may take.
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
          status:
            description: What the manager last saw and did.
            properties:
              addresses:
                description: >-
                  The VM's addresses. The Hostname entry is the name that its Node registers
                  under.
                items:
                  properties:
                    address:
                      description: The name or IP address.
                      type: string
                    type:
                      description: Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
                      type: string
                  required:
                  - address
                  - type
                  type: object
                type: array
              conditions:
                description: >-
                  The Node's conditions, and Held, which is True while something outside the
                  Machine stops it. No timeout runs out meanwhile.
                items:
                  properties:
                    lastHeartbeatTime:
                      description: When the condition was last reported.
                      format: date-time
                      type: string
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
              currentStatus:
                description: Where the Machine is in its life.
                properties:
                  lastUpdateTime:
                    description: "Where the phase's timeout counts from: when the phase began, moved on by any time spent held."
                    format: date-time
                    type: string
                  phase:
                    description: >-
                      Empty while the VM is made, CrashLoopBackOff while that fails, Pending until
                      the Node can take pods, then Running (Available where there is no cluster to join).
                      Unknown while the Node is unhealthy. InPlaceUpdating, InPlaceUpdateSuccessful or
                      InPlaceUpdateFailed in an update in place. Failed after a timeout, and
                      Terminating once deleted.
                    type: string
                  preserveExpiryTime:
                    description: When a preserved Machine stops being kept.
                    format: date-time
                    type: string
                  timeoutActive:
                    description: True while the Machine is Pending.
                    type: boolean
                type: object
              lastKnownState:
                description: What the driver asked to have kept about this VM. Only the driver reads it.
                type: string
              lastOperation:
                description: What the manager is doing or last did, and why it waits or failed.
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
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: spec.class.name must name a MachineClass
          rule: has(self.spec.class) && has(self.spec.class.name) && self.spec.class.name != ''
    served: true
    storage: true
    subresources:
      status: {}
