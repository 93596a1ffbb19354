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
  name: machinedeployments.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: MachineDeployment
    plural: machinedeployments
    shortNames:
    - md
    singular: machinedeployment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Available")].status
      name: Available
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
    - jsonPath: .status.phase
      name: Phase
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
              clusterName:
                description: The cluster that the machines join.
                maxLength: 63
                minLength: 1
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
              paused:
                description: If true, no rollout starts or goes on. Scaling and changes in place still work.
                type: boolean
              progressDeadlineSeconds:
                description: >-
                  In v1beta1, how long a rollout may go without progress before the phase is
                  Failed. Nothing is undone. The annotation machinist/progress-deadline wins.
                format: int32
                minimum: 0
                type: integer
              remediation:
                description: How a MachineHealthCheck's verdicts are carried out.
                properties:
                  maxInFlight:
                    description: "How many unhealthy machines are replaced at once: a count, or a percentage that rounds up. The default is 1."
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a count such as 2 or a percentage such as "25%"
                      rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                type: object
              replicas:
                description: >-
                  The number of machines. The manager fills in 1, or with an autoscaler's size
                  annotations, a number within those.
                format: int32
                minimum: 0
                type: integer
              revisionHistoryLimit:
                description: >-
                  In v1beta1, how many old, empty MachineSets to keep. The annotation
                  machinist/revision-history-limit wins.
                format: int32
                minimum: 0
                type: integer
              rollout:
                description: How and when old machines are replaced by new ones.
                properties:
                  after:
                    description: Once this time has passed, machines of sets that are older are replaced.
                    format: date-time
                    type: string
                  strategy:
                    description: How old machines are replaced. The default is a RollingUpdate.
                    properties:
                      rollingUpdate:
                        description: The bounds of a RollingUpdate.
                        properties:
                          maxSurge:
                            description: "How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up. The default is 1."
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: must be a count such as 2 or a percentage such as "25%"
                              rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                          maxUnavailable:
                            description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down. The default is 0."
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: must be a count such as 2 or a percentage such as "25%"
                              rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                        type: object
                      type:
                        description: >-
                          RollingUpdate replaces a few machines at a time. OnDelete replaces an old
                          machine once you have deleted it.
                        enum:
                        - RollingUpdate
                        - OnDelete
                        type: string
                    required:
                    - type
                    type: object
                type: object
              rolloutAfter:
                description: In v1beta1, in place of rollout.after.
                format: date-time
                type: string
              selector:
                description: >-
                  Which Machines are the deployment's. The manager adds the cluster's name, and
                  the deployment's if it is empty.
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
              strategy:
                description: In v1beta1, in place of rollout.strategy, deletion and remediation.
                properties:
                  remediation:
                    description: How a MachineHealthCheck's verdicts are carried out.
                    properties:
                      maxInFlight:
                        description: "How many unhealthy machines are replaced at once: a count, or a percentage that rounds up. The default is 1."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                  rollingUpdate:
                    description: The bounds of a RollingUpdate.
                    properties:
                      deletePolicy:
                        description: Which of the healthy machines go first. Random, the default, goes by name.
                        enum:
                        - Random
                        - Newest
                        - Oldest
                        type: string
                      maxSurge:
                        description: "How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                      maxUnavailable:
                        description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                  type:
                    description: >-
                      RollingUpdate replaces a few machines at a time. OnDelete replaces an old
                      machine once you have deleted it.
                    enum:
                    - RollingUpdate
                    - OnDelete
                    type: string
                type: object
              template:
                description: What each machine is made from.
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
            - message: "rollout.strategy takes the place of v1beta1's strategy.type: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?type.orValue('RollingUpdate') == 'RollingUpdate'"
            - message: "rollout.strategy takes the place of v1beta1's strategy.rollingUpdate.maxSurge: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?rollingUpdate.?maxSurge.orValue(1) == 1"
            - message: "rollout.strategy takes the place of v1beta1's strategy.rollingUpdate.maxUnavailable: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?rollingUpdate.?maxUnavailable.orValue(0) == 0"
            - message: "deletion.order takes the place of v1beta1's strategy.rollingUpdate.deletePolicy: remove one of them"
              rule: "!self.?deletion.?order.hasValue() || !self.?strategy.?rollingUpdate.?deletePolicy.hasValue()"
            - message: "remediation takes the place of v1beta1's strategy.remediation: remove one of them"
              rule: "!self.?remediation.hasValue() || !self.?strategy.?remediation.hasValue()"
            - message: "machineNaming takes the place of v1beta1's machineNamingStrategy: remove one of them"
              rule: "!self.?machineNaming.hasValue() || !self.?machineNamingStrategy.hasValue()"
            - message: "template.spec.minReadySeconds takes the place of v1beta1's minReadySeconds: remove one of them"
              rule: "!self.?template.?spec.?minReadySeconds.hasValue() || self.?minReadySeconds.orValue(0) == 0"
          status:
            description: What the manager last saw.
            properties:
              availableReplicas:
                description: The machines that have been Ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: "Upstream's, and two more: Progressing says how the rollout is going, and ReplicaFailure is present while something is missing or has failed."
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
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Running; ScalingUp, also during a rollout; ScalingDown; Failed after a missed
                  deadline; or Unknown while the cluster cannot be reached.
                type: string
              readyReplicas:
                description: The machines that are Ready.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: All of the deployment's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
              selector:
                description: The selector, as text.
                type: string
              unavailableReplicas:
                description: In v1beta1, the machines that the sets are asked for, less the available ones.
                format: int32
                minimum: 0
                type: integer
              upToDateReplicas:
                description: The machines made from the current template.
                format: int32
                minimum: 0
                type: integer
              updatedReplicas:
                description: In v1beta1, in place of upToDateReplicas.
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
        - message: >-
            metadata.name becomes the value of a label, and so may have at most 63
            characters
          rule: size(self.metadata.name) <= 63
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
    - jsonPath: .status.updatedReplicas
      name: Updated
      type: integer
    - jsonPath: .status.unavailableReplicas
      name: Unavailable
      type: integer
    - jsonPath: .status.phase
      name: Phase
      type: string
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
              clusterName:
                description: The cluster that the machines join.
                maxLength: 63
                minLength: 1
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
                default: 0
                description: In v1beta1, in place of template.spec.minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              paused:
                description: If true, no rollout starts or goes on. Scaling and changes in place still work.
                type: boolean
              progressDeadlineSeconds:
                default: 600
                description: >-
                  In v1beta1, how long a rollout may go without progress before the phase is
                  Failed. Nothing is undone. The annotation machinist/progress-deadline wins.
                format: int32
                minimum: 0
                type: integer
              remediation:
                description: How a MachineHealthCheck's verdicts are carried out.
                properties:
                  maxInFlight:
                    description: "How many unhealthy machines are replaced at once: a count, or a percentage that rounds up. The default is 1."
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a count such as 2 or a percentage such as "25%"
                      rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                type: object
              replicas:
                description: >-
                  The number of machines. The manager fills in 1, or with an autoscaler's size
                  annotations, a number within those.
                format: int32
                minimum: 0
                type: integer
              revisionHistoryLimit:
                default: 1
                description: >-
                  In v1beta1, how many old, empty MachineSets to keep. The annotation
                  machinist/revision-history-limit wins.
                format: int32
                minimum: 0
                type: integer
              rollout:
                description: How and when old machines are replaced by new ones.
                properties:
                  after:
                    description: Once this time has passed, machines of sets that are older are replaced.
                    format: date-time
                    type: string
                  strategy:
                    description: How old machines are replaced. The default is a RollingUpdate.
                    properties:
                      rollingUpdate:
                        description: The bounds of a RollingUpdate.
                        properties:
                          maxSurge:
                            description: "How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up. The default is 1."
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: must be a count such as 2 or a percentage such as "25%"
                              rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                          maxUnavailable:
                            description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down. The default is 0."
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: must be a count such as 2 or a percentage such as "25%"
                              rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                        type: object
                      type:
                        description: >-
                          RollingUpdate replaces a few machines at a time. OnDelete replaces an old
                          machine once you have deleted it.
                        enum:
                        - RollingUpdate
                        - OnDelete
                        type: string
                    required:
                    - type
                    type: object
                type: object
              rolloutAfter:
                description: In v1beta1, in place of rollout.after.
                format: date-time
                type: string
              selector:
                default: {}
                description: >-
                  Which Machines are the deployment's. The manager adds the cluster's name, and
                  the deployment's if it is empty.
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
              strategy:
                default: {}
                description: In v1beta1, in place of rollout.strategy, deletion and remediation.
                properties:
                  remediation:
                    description: How a MachineHealthCheck's verdicts are carried out.
                    properties:
                      maxInFlight:
                        description: "How many unhealthy machines are replaced at once: a count, or a percentage that rounds up. The default is 1."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                  rollingUpdate:
                    default: {}
                    description: The bounds of a RollingUpdate.
                    properties:
                      deletePolicy:
                        description: Which of the healthy machines go first. Random, the default, goes by name.
                        enum:
                        - Random
                        - Newest
                        - Oldest
                        type: string
                      maxSurge:
                        default: 1
                        description: "How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                      maxUnavailable:
                        default: 0
                        description: "How far the available machines may fall below replicas: a count, or a percentage that rounds down."
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                  type:
                    default: RollingUpdate
                    description: >-
                      RollingUpdate replaces a few machines at a time. OnDelete replaces an old
                      machine once you have deleted it.
                    enum:
                    - RollingUpdate
                    - OnDelete
                    type: string
                type: object
              template:
                description: What each machine is made from.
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
            - message: "rollout.strategy takes the place of v1beta1's strategy.type: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?type.orValue('RollingUpdate') == 'RollingUpdate'"
            - message: "rollout.strategy takes the place of v1beta1's strategy.rollingUpdate.maxSurge: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?rollingUpdate.?maxSurge.orValue(1) == 1"
            - message: "rollout.strategy takes the place of v1beta1's strategy.rollingUpdate.maxUnavailable: remove one of them"
              rule: "!self.?rollout.?strategy.hasValue() || self.?strategy.?rollingUpdate.?maxUnavailable.orValue(0) == 0"
            - message: "deletion.order takes the place of v1beta1's strategy.rollingUpdate.deletePolicy: remove one of them"
              rule: "!self.?deletion.?order.hasValue() || !self.?strategy.?rollingUpdate.?deletePolicy.hasValue()"
            - message: "remediation takes the place of v1beta1's strategy.remediation: remove one of them"
              rule: "!self.?remediation.hasValue() || !self.?strategy.?remediation.hasValue()"
            - message: "machineNaming takes the place of v1beta1's machineNamingStrategy: remove one of them"
              rule: "!self.?machineNaming.hasValue() || !self.?machineNamingStrategy.hasValue()"
            - message: "template.spec.minReadySeconds takes the place of v1beta1's minReadySeconds: remove one of them"
              rule: "!self.?template.?spec.?minReadySeconds.hasValue() || self.?minReadySeconds.orValue(0) == 0"
          status:
            description: What the manager last saw.
            properties:
              availableReplicas:
                description: The machines that have been Ready for minReadySeconds.
                format: int32
                minimum: 0
                type: integer
              conditions:
                description: "Upstream's, and two more: Progressing says how the rollout is going, and ReplicaFailure is present while something is missing or has failed."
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
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Running; ScalingUp, also during a rollout; ScalingDown; Failed after a missed
                  deadline; or Unknown while the cluster cannot be reached.
                type: string
              readyReplicas:
                description: The machines that are Ready.
                format: int32
                minimum: 0
                type: integer
              replicas:
                description: All of the deployment's machines, those being deleted included.
                format: int32
                minimum: 0
                type: integer
              selector:
                description: The selector, as text.
                type: string
              unavailableReplicas:
                default: 0
                description: In v1beta1, the machines that the sets are asked for, less the available ones.
                format: int32
                minimum: 0
                type: integer
              upToDateReplicas:
                description: The machines made from the current template.
                format: int32
                minimum: 0
                type: integer
              updatedReplicas:
                default: 0
                description: In v1beta1, in place of upToDateReplicas.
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
        - message: >-
            metadata.name becomes the value of a label, and so may have at most 63
            characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: false
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
