---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: openstack
  name: workers.extensions.gardener.cloud
spec:
  group: extensions.gardener.cloud
  names:
    kind: Worker
    plural: workers
    singular: worker
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.region
      name: Region
      type: string
    - jsonPath: .status.lastOperation.state
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A Worker is a cluster's pools of nodes. Each pool and zone becomes a
          MachineDeployment.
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
            description: The pools that are wanted.
            properties:
              class:
                description: >-
                  The class of extension that is meant. Only objects with none, or with shoot,
                  are served.
                type: string
              infrastructureProviderStatus:
                description: >-
                  An InfrastructureStatus. By default it is that of the namespace's
                  Infrastructure.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              pools:
                description: >-
                  The pools. One that is taken out loses its machines, once the others are
                  available.
                items:
                  properties:
                    annotations:
                      additionalProperties:
                        type: string
                      default: {}
                      description: Annotations for the Nodes.
                      type: object
                    architecture:
                      description: >-
                        The processor architecture. By default it is the machine type's in the profile,
                        or amd64.
                      type: string
                    clusterAutoscaler:
                      description: Settings for an autoscaler, which become annotations of the deployments.
                      properties:
                        maxNodeProvisionTime:
                          description: How long to wait for a new Node.
                          type: string
                        scaleDownGpuUtilizationThreshold:
                          description: The same for GPUs.
                          type: string
                        scaleDownUnneededTime:
                          description: How long a Node must be unneeded before it is removed.
                          type: string
                        scaleDownUnreadyTime:
                          description: The same for a Node that is not Ready.
                          type: string
                        scaleDownUtilizationThreshold:
                          description: The share of a Node's resources in use below which it may be removed.
                          type: string
                      type: object
                    dataVolumes:
                      default: []
                      description: Further volumes for each new server, which are empty, and are deleted with it.
                      items:
                        properties:
                          encrypted:
                            description: "Not applied: the volume type decides."
                            type: boolean
                          name:
                            description: Its name.
                            type: string
                          size:
                            description: Its size.
                            type: string
                          type:
                            description: Its volume type.
                            type: string
                        required:
                        - name
                        - size
                        type: object
                      type: array
                    kubeletConfig:
                      description: The kubelet's settings. The user data has to apply them.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    kubeletDataVolumeName:
                      description: Not applied.
                      type: string
                    kubernetesVersion:
                      description: The kubelet's version. The user data has to install it.
                      type: string
                    labels:
                      additionalProperties:
                        type: string
                      default: {}
                      description: Labels for the Nodes, which also become the servers' metadata.
                      type: object
                    machineControllerManager:
                      description: Timeouts and limits for each Machine.
                      properties:
                        autoPreserveFailedMachineMax:
                          description: How many Failed machines to keep for debugging, over all zones.
                          format: int32
                          minimum: 0
                          type: integer
                        disableHealthTimeout:
                          description: Each Machine's disableHealthTimeout.
                          type: boolean
                        inPlaceUpdateTimeout:
                          description: Each Machine's inPlaceUpdateTimeout.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 1.5h or 2h30m
                            rule: >-
                              self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                        machineCreationTimeout:
                          description: Each Machine's creationTimeout.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 1.5h or 2h30m
                            rule: >-
                              self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                        machineDrainTimeout:
                          description: Each Machine's drainTimeout.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 1.5h or 2h30m
                            rule: >-
                              self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                        machineHealthTimeout:
                          description: Each Machine's healthTimeout.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 1.5h or 2h30m
                            rule: >-
                              self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                        machinePreserveTimeout:
                          description: Each Machine's machinePreserveTimeout.
                          maxLength: 64
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 1.5h or 2h30m
                            rule: >-
                              self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                        maxEvictRetries:
                          description: Each Machine's maxEvictRetries.
                          format: int32
                          minimum: 0
                          type: integer
                        nodeConditions:
                          description: Each Machine's nodeConditions.
                          items:
                            type: string
                          type: array
                      type: object
                    machineImage:
                      description: One of the profile's machineImages.
                      properties:
                        name:
                          description: The image's name in the profile.
                          type: string
                        version:
                          description: Its version.
                          type: string
                      required:
                      - name
                      - version
                      type: object
                    machineType:
                      description: The flavor's name.
                      type: string
                    maxSurge:
                      description: How many more VMs may exist during a rollout, over all zones.
                      minimum: 0.0
                      pattern: ^[0-9]{1,9}%$
                      x-kubernetes-int-or-string: true
                    maxUnavailable:
                      description: How many machines may be unavailable during a rollout, over all zones.
                      minimum: 0.0
                      pattern: ^[0-9]{1,9}%$
                      x-kubernetes-int-or-string: true
                    maximum:
                      description: The most machines, over all zones.
                      format: int32
                      minimum: 0
                      type: integer
                    minimum:
                      description: The fewest machines, over all zones.
                      format: int32
                      minimum: 0
                      type: integer
                    name:
                      description: The pool's name, which goes into the names of its machines.
                      type: string
                    nodeAgentSecretName:
                      description: >-
                        Set by Gardener, which changes it to replace the machines. Without it, a change
                        of the image, the machine type, the volume or the user data replaces them.
                      type: string
                    nodeTemplate:
                      description: >-
                        What a Node of the pool has. By default it is what the profile says of the
                        machine type.
                      properties:
                        capacity:
                          additionalProperties:
                            pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                            x-kubernetes-int-or-string: true
                          default: {}
                          description: The Node's resources, such as cpu, memory and gpu.
                          type: object
                        virtualCapacity:
                          additionalProperties:
                            pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                            x-kubernetes-int-or-string: true
                          default: {}
                          description: Resources that the Node is to advertise although no hardware backs them.
                          type: object
                      type: object
                    priority:
                      description: The pool's rank for an autoscaler. It is passed on in the status.
                      format: int32
                      type: integer
                    providerConfig:
                      description: A WorkerConfig.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    taints:
                      default: []
                      description: Taints for the Nodes.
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
                    updateStrategy:
                      description: AutoRollingUpdate, which is the default.
                      type: string
                    userData:
                      description: The user data itself, in base64, for a pool without userDataSecretRef.
                      format: byte
                      type: string
                    userDataSecretRef:
                      description: The key, of a Secret in the same namespace, that holds the user data.
                      properties:
                        key:
                          description: The key.
                          type: string
                        name:
                          description: The Secret's name.
                          type: string
                        optional:
                          description: "Not applied: the key must exist."
                          type: boolean
                      required:
                      - key
                      type: object
                    volume:
                      description: The root volume. Without one, a server has its flavor's disk.
                      properties:
                        encrypted:
                          description: "Not applied: the volume type decides."
                          type: boolean
                        name:
                          description: "Not applied: the volume is named like its Machine."
                          type: string
                        size:
                          description: Its size, such as 50Gi.
                          type: string
                        type:
                          description: Its Cinder volume type.
                          type: string
                      required:
                      - size
                      type: object
                    zones:
                      default: []
                      description: >-
                        The zones that the machines are spread over. Zones may only be added, or taken
                        away, at the end.
                      items:
                        type: string
                      type: array
                  required:
                  - machineType
                  - maxSurge
                  - maxUnavailable
                  - maximum
                  - minimum
                  - name
                  type: object
                maxItems: 500
                type: array
              providerConfig:
                description: Settings of the API group openstack.provider.extensions.gardener.cloud/v1alpha1.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              region:
                description: The OpenStack region.
                type: string
              secretRef:
                description: The Secret with the credentials.
                properties:
                  name:
                    description: The Secret's name.
                    type: string
                  namespace:
                    description: "The Secret's namespace: the class's own, which is the default, or one that --secret-namespace allows."
                    type: string
                type: object
                x-kubernetes-map-type: atomic
              sshPublicKey:
                description: "Not applied: the servers get the Infrastructure's key pair."
                format: byte
                type: string
              type:
                description: The kind of cloud. Only objects of type openstack are served.
                type: string
            required:
            - pools
            - region
            - secretRef
            - type
            type: object
            x-kubernetes-validations:
            - fieldPath: .type
              message: cannot change
              rule: self.type == oldSelf.type
            - fieldPath: .class
              message: cannot change
              rule: "has(self.class) ? has(oldSelf.class) && self.class == oldSelf.class : !has(oldSelf.class)"
          status:
            description: What the manager last saw and did.
            properties:
              conditions:
                description: Left to other controllers, such as Gardener's health checks.
                items:
                  properties:
                    codes:
                      description: The kinds of cause.
                      items:
                        type: string
                      type: array
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                    lastUpdateTime:
                      description: When it was last reported.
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
              inPlaceUpdates:
                description: What the pools that are updated in place have reached.
                properties:
                  workerPoolToHashMap:
                    additionalProperties:
                      type: string
                    default: {}
                    description: For each pool, a hash of the settings that all of its machines have.
                    type: object
                type: object
              lastError:
                description: Why the last operation failed. It is absent unless it did.
                properties:
                  codes:
                    description: >-
                      The kind of cause, such as ERR_INFRA_QUOTA_EXCEEDED or
                      ERR_CONFIGURATION_PROBLEM.
                    items:
                      type: string
                    type: array
                  description:
                    description: The cause, with the cloud's own words.
                    type: string
                  lastUpdateTime:
                    description: When this last changed.
                    format: date-time
                    type: string
                  taskID:
                    description: Not set by the manager.
                    type: string
                required:
                - description
                type: object
              lastOperation:
                description: What the manager is doing or last did.
                properties:
                  description:
                    description: What happened, or what is being waited for.
                    type: string
                  lastUpdateTime:
                    description: When this last changed.
                    format: date-time
                    type: string
                  progress:
                    description: A percentage.
                    format: int32
                    type: integer
                  state:
                    description: Processing, Succeeded or Error.
                    type: string
                  type:
                    description: Create, Reconcile or Delete.
                    type: string
                required:
                - description
                - lastUpdateTime
                - progress
                - state
                - type
                type: object
              machineDeployments:
                description: The deployment of each pool and zone.
                items:
                  properties:
                    autoPreserveFailedMachineMax:
                      description: Its share of the Failed machines that are kept.
                      format: int32
                      minimum: 0
                      type: integer
                    maximum:
                      description: Its share of the pool's maximum.
                      format: int32
                      minimum: 0
                      type: integer
                    minimum:
                      description: Its share of the pool's minimum.
                      format: int32
                      minimum: 0
                      type: integer
                    name:
                      description: The MachineDeployment's name.
                      type: string
                    priority:
                      description: The pool's priority.
                      format: int32
                      type: integer
                  required:
                  - maximum
                  - minimum
                  - name
                  type: object
                type: array
              machineDeploymentsLastUpdateTime:
                description: When machineDeployments was last confirmed by an operation.
                format: date-time
                type: string
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              providerStatus:
                description: The outcome, for other objects to build on.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              resources:
                description: Left to other controllers.
                items:
                  properties:
                    name:
                      description: What the state calls the object.
                      type: string
                    resourceRef:
                      description: The object.
                      properties:
                        apiVersion:
                          description: Its API group and version.
                          type: string
                        kind:
                          description: Its kind.
                          type: string
                        name:
                          description: Its name.
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                  required:
                  - name
                  - resourceRef
                  type: object
                type: array
              state:
                description: What the manager must remember, such as the project and the IDs of what it made.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
