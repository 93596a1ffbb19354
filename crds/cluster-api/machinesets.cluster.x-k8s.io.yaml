---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: cluster-api
  name: machinesets.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: MachineSet
    plural: machinesets
    shortNames:
    - ms
    singular: machineset
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .spec.replicas
      name: Desired
      priority: 10
      type: integer
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .status.availableReplicas
      name: Available
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.template.spec.version
      name: Version
      type: string
    name: v1beta1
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
              clusterName:
                description: The cluster that the machines join.
                maxLength: 63
                minLength: 1
                type: string
              deletePolicy:
                default: Random
                description: Which of the healthy machines go first. Random goes by name.
                enum:
                - Random
                - Newest
                - Oldest
                type: string
              machineNamingStrategy:
                description: How new Machines are named.
                properties:
                  template:
                    description: >-
                      Text with {{ .random }} in it, and optionally {{ .cluster.name }} and {{
                      .machineSet.name }}.
                    maxLength: 256
                    minLength: 1
                    pattern: \{\{ *\.random *\}\}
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
                description: >-
                  The number of machines. The manager fills in 1, or with an autoscaler's size
                  annotations, a number within those.
                format: int32
                minimum: 0
                type: integer
              selector:
                default: {}
                description: >-
                  Which ownerless Machines the set adopts. The manager adds the cluster's name,
                  and the set's if it is empty.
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
                    default: {}
                    description: Labels that must all be present, with these values.
                    maxProperties: 64
                    type: object
                type: object
                x-kubernetes-map-type: granular
              template:
                description: What each new Machine is made from.
                properties:
                  metadata:
                    description: >-
                      Labels and annotations for each Machine and its provider's objects. They change
                      in place.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: The annotations to set.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: The labels to set.
                        type: object
                    type: object
                  spec:
                    description: >-
                      The spec of each Machine. The timeouts and readinessGates change in place; the
                      rest takes new machines.
                    properties:
                      bootstrap:
                        default: {}
                        description: >-
                          Where its user data comes from. For a MachineTemplate it may be empty, and the
                          class's is then used.
                        properties:
                          configRef:
                            description: >-
                              A bootstrap provider's object (in a template, its template), which fills in
                              dataSecretName.
                            properties:
                              apiVersion:
                                description: The object's API group and version.
                                type: string
                              fieldPath:
                                description: Not applied.
                                type: string
                              kind:
                                description: The object's kind.
                                type: string
                              name:
                                description: The object's name.
                                type: string
                              namespace:
                                description: "It may be left out: the object must be in the same namespace."
                                type: string
                              resourceVersion:
                                description: Not applied.
                                type: string
                              uid:
                                description: The object's uid.
                                type: string
                            type: object
                            x-kubernetes-map-type: atomic
                          dataSecretName:
                            description: The Secret whose key `value` is the user data.
                            type: string
                        type: object
                      clusterName:
                        description: "The Cluster that it joins. For a MachineTemplate there need be none: it then joins the manager's target cluster."
                        maxLength: 63
                        minLength: 1
                        type: string
                      failureDomain:
                        description: The zone.
                        type: string
                      infrastructureRef:
                        description: "What makes the VM: a MachineTemplate of machine.sapcloud.io, or a provider's object (in a template, its template)."
                        properties:
                          apiVersion:
                            description: The object's API group and version.
                            type: string
                          fieldPath:
                            description: Not applied.
                            type: string
                          kind:
                            description: The object's kind.
                            type: string
                          name:
                            description: The object's name.
                            type: string
                          namespace:
                            description: "It may be left out: the object must be in the same namespace."
                            type: string
                          resourceVersion:
                            description: Not applied.
                            type: string
                          uid:
                            description: The object's uid.
                            type: string
                        type: object
                        x-kubernetes-map-type: atomic
                      nodeDeletionTimeout:
                        description: >-
                          How long deleting the Node is tried before it is left behind. The default is
                          10s, and 0s is for ever.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeDrainTimeout:
                        description: >-
                          How long pods are evicted before the deletion goes on regardless. By default,
                          and for 0s, there is no limit.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeVolumeDetachTimeout:
                        description: >-
                          How long volumes may take to detach after that. By default, and for 0s, there
                          is no limit.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      providerID:
                        description: >-
                          The cloud's name for the VM, filled in once it exists. It is not copied from a
                          template.
                        type: string
                      readinessGates:
                        description: "Passed on, and not applied: they bear only on v1beta2's conditions."
                        items:
                          properties:
                            conditionType:
                              description: One of the Machine's conditions.
                              type: string
                            polarity:
                              description: Positive or Negative.
                              type: string
                          required:
                          - conditionType
                          type: object
                        maxItems: 32
                        type: array
                      version:
                        description: The Kubernetes version, for providers to install.
                        maxLength: 256
                        minLength: 1
                        pattern: ^v?(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)([-0-9a-zA-Z_\.+]*)?$
                        type: string
                    required:
                    - clusterName
                    - infrastructureRef
                    type: object
                required:
                - spec
                type: object
            required:
            - clusterName
            - template
            type: object
          status:
            description: What the manager last saw and did.
            properties:
              availableReplicas:
                default: 0
                description: The machines that have been ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: >-
                  MachinesCreated, Resized and MachinesReady, and Ready, which is the worst of
                  them.
                items:
                  properties:
                    lastTransitionTime:
                      description: When its status or its reason last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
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
              failureMessage:
                description: Not written.
                type: string
              failureReason:
                description: Not written.
                type: string
              fullyLabeledReplicas:
                default: 0
                description: The machines that have every label of the template.
                format: int32
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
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
              selector:
                description: The selector, as text.
                type: string
              v1beta2:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: spec.clusterName cannot change
          rule: self.spec.clusterName == oldSelf.spec.clusterName
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
