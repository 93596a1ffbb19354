---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    cluster.x-k8s.io/v1beta1: v1alpha1
    cluster.x-k8s.io/v1beta2: v1alpha1
    machinist/api: gardener
  name: machinetemplates.machine.sapcloud.io
spec:
  group: machine.sapcloud.io
  names:
    kind: MachineTemplate
    plural: machinetemplates
    singular: machinetemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .template.spec.class.name
      name: Class
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineTemplate is the infrastructureRef of Cluster API Machines whose VMs
          are made from a MachineClass.
        properties:
          apiVersion:
            description: The API group and version.
            type: string
          kind:
            description: The kind of object.
            type: string
          metadata:
            type: object
          status:
            description: What a Node of the template looks like, for autoscalers.
            properties:
              capacity:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: Its resources.
                type: object
              nodeInfo:
                description: Its platform.
                properties:
                  architecture:
                    description: As in the label kubernetes.io/arch.
                    type: string
                  operatingSystem:
                    description: As in the label kubernetes.io/os.
                    type: string
                required:
                - architecture
                - operatingSystem
                type: object
            type: object
          template:
            description: >-
              Of a Gardener Machine's spec, class and nodeTemplate are applied. Another class
              reaches only new machines.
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
        - message: template.spec.class.name must name a MachineClass
          rule: >-
            has(self.template) && has(self.template.spec) && has(self.template.spec.class)
            && has(self.template.spec.class.name) && self.template.spec.class.name != ''
    served: true
    storage: true
    subresources:
      status: {}
