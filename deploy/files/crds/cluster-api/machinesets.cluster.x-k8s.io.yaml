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
      type: integer
    - jsonPath: .status.replicas
      name: Current
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .status.availableReplicas
      name: Available
      type: integer
    - jsonPath: .status.upToDateReplicas
      name: Up-to-date
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      priority: 10
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.template.spec.version
      name: Version
      type: string
    name: v1beta2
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
                description: In v1beta1, in place of deletion.order.
                enum:
                - Random
                - Newest
                - Oldest
                type: string
              deletion:
                description: Which machines go first.
                properties:
                  order:
                    description: Which of the healthy machines go first. Random, the default, goes by name.
                    enum:
                    - Random
                    - Newest
                    - Oldest
                    type: string
                type: object
              machineNaming:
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
              machineNamingStrategy:
                description: In v1beta1, in place of machineNaming.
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
                description: In v1beta1, in place of template.spec.minReadySeconds.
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
                      The spec of each Machine. The timeouts, minReadySeconds, readinessGates and
                      taints change in place; the rest takes new machines.
                    properties:
                      bootstrap:
                        description: >-
                          Where its user data comes from. For a MachineTemplate it may be empty, and the
                          class's is then used.
                        properties:
                          configRef:
                            description: >-
                              A bootstrap provider's object (in a template, its template), which fills in
                              dataSecretName.
                            properties:
                              apiGroup:
                                description: >-
                                  The object's API group. The version is the one that the contract label of its
                                  CRD names.
                                type: string
                              apiVersion:
                                description: The object's API group and version, as v1beta1 gives them in place of apiGroup.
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
                      deletion:
                        description: How long the steps of its deletion may take.
                        properties:
                          nodeDeletionTimeoutSeconds:
                            description: >-
                              How long deleting the Node is tried before it is left behind. The default is
                              10, and 0 is for ever.
                            format: int32
                            minimum: 0
                            type: integer
                          nodeDrainTimeoutSeconds:
                            description: >-
                              How long pods are evicted before the deletion goes on regardless. By default,
                              and for 0, there is no limit.
                            format: int32
                            minimum: 0
                            type: integer
                          nodeVolumeDetachTimeoutSeconds:
                            description: >-
                              How long volumes may take to detach after that. By default, and for 0, there is
                              no limit.
                            format: int32
                            minimum: 0
                            type: integer
                        type: object
                      failureDomain:
                        description: The zone.
                        type: string
                      infrastructureRef:
                        description: "What makes the VM: a MachineTemplate of machine.sapcloud.io, or a provider's object (in a template, its template)."
                        properties:
                          apiGroup:
                            description: >-
                              The object's API group. The version is the one that the contract label of its
                              CRD names.
                            type: string
                          apiVersion:
                            description: The object's API group and version, as v1beta1 gives them in place of apiGroup.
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
                      minReadySeconds:
                        description: How long the Machine must have been Ready before it is Available.
                        format: int32
                        minimum: 0
                        type: integer
                      nodeDeletionTimeout:
                        description: In v1beta1, in place of deletion.nodeDeletionTimeoutSeconds.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeDrainTimeout:
                        description: In v1beta1, in place of deletion.nodeDrainTimeoutSeconds.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeVolumeDetachTimeout:
                        description: In v1beta1, in place of deletion.nodeVolumeDetachTimeoutSeconds.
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
                        description: >-
                          Further conditions of the Machine, which other controllers set, that must hold
                          for it to be Ready.
                        items:
                          properties:
                            conditionType:
                              description: The type of one of the object's conditions.
                              type: string
                            polarity:
                              description: >-
                                With Positive, the default, the condition must be True. With Negative it must
                                be False.
                              type: string
                          required:
                          - conditionType
                          type: object
                        maxItems: 32
                        type: array
                      taints:
                        description: Taints for the Node.
                        items:
                          properties:
                            effect:
                              description: What becomes of a pod that does not tolerate it.
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                            key:
                              description: What a pod's toleration must name.
                              maxLength: 317
                              minLength: 1
                              type: string
                            propagation:
                              description: >-
                                Always keeps the taint on the Node for as long as it is listed.
                                OnInitialization puts it there once, for something else to take off.
                              enum:
                              - Always
                              - OnInitialization
                              type: string
                            value:
                              description: What a toleration with the Equal operator must match.
                              maxLength: 63
                              type: string
                          required:
                          - effect
                          - key
                          - propagation
                          type: object
                        maxItems: 64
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
                    x-kubernetes-validations:
                    - message: "deletion.nodeDrainTimeoutSeconds takes the place of v1beta1's nodeDrainTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeDrainTimeoutSeconds.hasValue() || !self.?nodeDrainTimeout.hasValue()"
                    - message: "deletion.nodeVolumeDetachTimeoutSeconds takes the place of v1beta1's nodeVolumeDetachTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeVolumeDetachTimeoutSeconds.hasValue() || !self.?nodeVolumeDetachTimeout.hasValue()"
                    - message: "deletion.nodeDeletionTimeoutSeconds takes the place of v1beta1's nodeDeletionTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeDeletionTimeoutSeconds.hasValue() || !self.?nodeDeletionTimeout.hasValue()"
                required:
                - spec
                type: object
            required:
            - clusterName
            - template
            type: object
            x-kubernetes-validations:
            - message: "deletion.order takes the place of v1beta1's deletePolicy: remove one of them"
              rule: "!self.?deletion.?order.hasValue() || self.?deletePolicy.orValue('Random') == 'Random'"
            - message: "machineNaming takes the place of v1beta1's machineNamingStrategy: remove one of them"
              rule: "!self.?machineNaming.hasValue() || !self.?machineNamingStrategy.hasValue()"
            - message: "template.spec.minReadySeconds takes the place of v1beta1's minReadySeconds: remove one of them"
              rule: "!self.?template.?spec.?minReadySeconds.hasValue() || self.?minReadySeconds.orValue(0) == 0"
          status:
            description: What the manager last saw and did.
            properties:
              availableReplicas:
                description: The machines that have been Ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: Upstream's, and ReplicaFailure while machines cannot be made or deleted.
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
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failureMessage:
                description: Not written.
                type: string
              failureReason:
                description: Not written.
                type: string
              fullyLabeledReplicas:
                description: In v1beta1, the machines that have every label of the template.
                format: int32
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              readyReplicas:
                description: The machines that are Ready.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: All of the set's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
              selector:
                description: The selector, as text.
                type: string
              upToDateReplicas:
                description: All machines, unless the set is an old one of its deployment.
                format: int32
                minimum: 0
                type: integer
              v1beta2:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              versions:
                description: How many of the machines run each version of the kubelet.
                items:
                  properties:
                    replicas:
                      default: 0
                      description: How many machines run it.
                      format: int32
                      minimum: 0
                      type: integer
                    version:
                      description: A version of the kubelet.
                      type: string
                  required:
                  - version
                  type: object
                type: array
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
                description: In v1beta1, in place of deletion.order.
                enum:
                - Random
                - Newest
                - Oldest
                type: string
              deletion:
                description: Which machines go first.
                properties:
                  order:
                    description: Which of the healthy machines go first. Random, the default, goes by name.
                    enum:
                    - Random
                    - Newest
                    - Oldest
                    type: string
                type: object
              machineNaming:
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
              machineNamingStrategy:
                description: In v1beta1, in place of machineNaming.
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
                description: In v1beta1, in place of template.spec.minReadySeconds.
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
                      The spec of each Machine. The timeouts, minReadySeconds, readinessGates and
                      taints change in place; the rest takes new machines.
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
                              apiGroup:
                                description: >-
                                  The object's API group. The version is the one that the contract label of its
                                  CRD names.
                                type: string
                              apiVersion:
                                description: The object's API group and version, as v1beta1 gives them in place of apiGroup.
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
                      deletion:
                        description: How long the steps of its deletion may take.
                        properties:
                          nodeDeletionTimeoutSeconds:
                            description: >-
                              How long deleting the Node is tried before it is left behind. The default is
                              10, and 0 is for ever.
                            format: int32
                            minimum: 0
                            type: integer
                          nodeDrainTimeoutSeconds:
                            description: >-
                              How long pods are evicted before the deletion goes on regardless. By default,
                              and for 0, there is no limit.
                            format: int32
                            minimum: 0
                            type: integer
                          nodeVolumeDetachTimeoutSeconds:
                            description: >-
                              How long volumes may take to detach after that. By default, and for 0, there is
                              no limit.
                            format: int32
                            minimum: 0
                            type: integer
                        type: object
                      failureDomain:
                        description: The zone.
                        type: string
                      infrastructureRef:
                        description: "What makes the VM: a MachineTemplate of machine.sapcloud.io, or a provider's object (in a template, its template)."
                        properties:
                          apiGroup:
                            description: >-
                              The object's API group. The version is the one that the contract label of its
                              CRD names.
                            type: string
                          apiVersion:
                            description: The object's API group and version, as v1beta1 gives them in place of apiGroup.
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
                      minReadySeconds:
                        description: How long the Machine must have been Ready before it is Available.
                        format: int32
                        minimum: 0
                        type: integer
                      nodeDeletionTimeout:
                        description: In v1beta1, in place of deletion.nodeDeletionTimeoutSeconds.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeDrainTimeout:
                        description: In v1beta1, in place of deletion.nodeDrainTimeoutSeconds.
                        maxLength: 64
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 1.5h or 2h30m
                          rule: >-
                            self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                      nodeVolumeDetachTimeout:
                        description: In v1beta1, in place of deletion.nodeVolumeDetachTimeoutSeconds.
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
                        description: >-
                          Further conditions of the Machine, which other controllers set, that must hold
                          for it to be Ready.
                        items:
                          properties:
                            conditionType:
                              description: The type of one of the object's conditions.
                              type: string
                            polarity:
                              description: >-
                                With Positive, the default, the condition must be True. With Negative it must
                                be False.
                              type: string
                          required:
                          - conditionType
                          type: object
                        maxItems: 32
                        type: array
                      taints:
                        description: Taints for the Node.
                        items:
                          properties:
                            effect:
                              description: What becomes of a pod that does not tolerate it.
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                            key:
                              description: What a pod's toleration must name.
                              maxLength: 317
                              minLength: 1
                              type: string
                            propagation:
                              description: >-
                                Always keeps the taint on the Node for as long as it is listed.
                                OnInitialization puts it there once, for something else to take off.
                              enum:
                              - Always
                              - OnInitialization
                              type: string
                            value:
                              description: What a toleration with the Equal operator must match.
                              maxLength: 63
                              type: string
                          required:
                          - effect
                          - key
                          - propagation
                          type: object
                        maxItems: 64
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
                    x-kubernetes-validations:
                    - message: "deletion.nodeDrainTimeoutSeconds takes the place of v1beta1's nodeDrainTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeDrainTimeoutSeconds.hasValue() || !self.?nodeDrainTimeout.hasValue()"
                    - message: "deletion.nodeVolumeDetachTimeoutSeconds takes the place of v1beta1's nodeVolumeDetachTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeVolumeDetachTimeoutSeconds.hasValue() || !self.?nodeVolumeDetachTimeout.hasValue()"
                    - message: "deletion.nodeDeletionTimeoutSeconds takes the place of v1beta1's nodeDeletionTimeout: remove one of them"
                      rule: "!self.?deletion.?nodeDeletionTimeoutSeconds.hasValue() || !self.?nodeDeletionTimeout.hasValue()"
                required:
                - spec
                type: object
            required:
            - clusterName
            - template
            type: object
            x-kubernetes-validations:
            - message: "deletion.order takes the place of v1beta1's deletePolicy: remove one of them"
              rule: "!self.?deletion.?order.hasValue() || self.?deletePolicy.orValue('Random') == 'Random'"
            - message: "machineNaming takes the place of v1beta1's machineNamingStrategy: remove one of them"
              rule: "!self.?machineNaming.hasValue() || !self.?machineNamingStrategy.hasValue()"
            - message: "template.spec.minReadySeconds takes the place of v1beta1's minReadySeconds: remove one of them"
              rule: "!self.?template.?spec.?minReadySeconds.hasValue() || self.?minReadySeconds.orValue(0) == 0"
          status:
            description: What the manager last saw and did.
            properties:
              availableReplicas:
                description: The machines that have been Ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: Upstream's, and ReplicaFailure while machines cannot be made or deleted.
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
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failureMessage:
                description: Not written.
                type: string
              failureReason:
                description: Not written.
                type: string
              fullyLabeledReplicas:
                default: 0
                description: In v1beta1, the machines that have every label of the template.
                format: int32
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              readyReplicas:
                description: The machines that are Ready.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: All of the set's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
              selector:
                description: The selector, as text.
                type: string
              upToDateReplicas:
                description: All machines, unless the set is an old one of its deployment.
                format: int32
                minimum: 0
                type: integer
              v1beta2:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              versions:
                description: How many of the machines run each version of the kubelet.
                items:
                  properties:
                    replicas:
                      default: 0
                      description: How many machines run it.
                      format: int32
                      minimum: 0
                      type: integer
                    version:
                      description: A version of the kubelet.
                      type: string
                  required:
                  - version
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: spec.clusterName cannot change
          rule: self.spec.clusterName == oldSelf.spec.clusterName
    served: true
    storage: false
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
