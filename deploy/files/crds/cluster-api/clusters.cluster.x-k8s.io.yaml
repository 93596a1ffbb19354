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
  name: clusters.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: Cluster
    plural: clusters
    shortNames:
    - cl
    singular: cluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Available")].status
      name: Available
      type: string
    - jsonPath: .status.workers.desiredReplicas
      name: W Desired
      type: integer
    - jsonPath: .status.workers.replicas
      name: W Current
      priority: 10
      type: integer
    - jsonPath: .status.workers.readyReplicas
      name: W Ready
      priority: 10
      type: integer
    - jsonPath: .status.workers.availableReplicas
      name: W Available
      type: integer
    - jsonPath: .status.workers.upToDateReplicas
      name: W Up-to-date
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
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: >-
          A Cluster is what Machines join. Its control plane is hosted or managed
          elsewhere. Deleting it deletes its Machines.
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
            description: Where the cluster is, and which providers' objects belong to it.
            properties:
              availabilityGates:
                description: >-
                  Further conditions of the Cluster, which other controllers set, that must hold
                  for it to be Available.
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
              clusterNetwork:
                description: The ranges of pods and Services, for providers to read.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              controlPlaneEndpoint:
                description: The address of the API server. By default it is copied from a provider's object.
                properties:
                  host:
                    description: A host name or an IP address.
                    type: string
                  port:
                    description: The port.
                    format: int32
                    maximum: 65535.0
                    minimum: 0
                    type: integer
                type: object
              controlPlaneRef:
                description: >-
                  A provider's object for a hosted control plane. One that is made of Machines is
                  refused.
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
                x-kubernetes-map-type: granular
              infrastructureRef:
                description: >-
                  A provider's object, such as an OpenStackCluster, for the networks and the
                  failure domains.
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
                x-kubernetes-map-type: granular
              paused:
                description: >-
                  If true, nothing is done about the Cluster or its Machines, here or by
                  providers.
                type: boolean
              topology:
                description: >-
                  A Cluster that has this is refused, since ClusterClasses need Cluster API's own
                  controller.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: >-
                  Available says whether the cluster and its workers can be used, and the others
                  say why not.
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
              controlPlane:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              controlPlaneReady:
                description: In v1beta1, in place of initialization.controlPlaneInitialized.
                type: boolean
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failureDomains:
                description: The zones, as the infrastructure provider gives them.
                items:
                  properties:
                    attributes:
                      additionalProperties:
                        type: string
                      description: The provider's own.
                      type: object
                    controlPlane:
                      description: Whether a control plane may run there.
                      type: boolean
                    name:
                      description: What a Machine's failureDomain names.
                      type: string
                  required:
                  - name
                  type: object
                type: array
              infrastructureReady:
                description: In v1beta1, in place of initialization.infrastructureProvisioned.
                type: boolean
              initialization:
                description: What providers wait for. Neither field goes back.
                properties:
                  controlPlaneInitialized:
                    description: Whether there is an API server to join.
                    type: boolean
                  infrastructureProvisioned:
                    description: Whether the infrastructure provider has set the cluster up.
                    type: boolean
                type: object
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Pending, Provisioning, Provisioned or Deleting. Failed if the Cluster is
                  refused.
                type: string
              v1beta2:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              workers:
                description: The counts of the Machines.
                properties:
                  availableReplicas:
                    description: How many are Available.
                    format: int32
                    minimum: 0
                    type: integer
                  desiredReplicas:
                    description: How many machines are wanted.
                    format: int32
                    minimum: 0
                    type: integer
                  readyReplicas:
                    description: How many are Ready.
                    format: int32
                    minimum: 0
                    type: integer
                  replicas:
                    description: How many there are, those being deleted included.
                    format: int32
                    minimum: 0
                    type: integer
                  upToDateReplicas:
                    description: How many no rollout is going to replace.
                    format: int32
                    minimum: 0
                    type: integer
                type: object
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Available")].status
      name: Available
      type: string
    - jsonPath: .status.workers.desiredReplicas
      name: W Desired
      type: integer
    - jsonPath: .status.workers.replicas
      name: W Current
      priority: 10
      type: integer
    - jsonPath: .status.workers.readyReplicas
      name: W Ready
      priority: 10
      type: integer
    - jsonPath: .status.workers.availableReplicas
      name: W Available
      type: integer
    - jsonPath: .status.workers.upToDateReplicas
      name: W Up-to-date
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
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A Cluster is what Machines join. Its control plane is hosted or managed
          elsewhere. Deleting it deletes its Machines.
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
            description: Where the cluster is, and which providers' objects belong to it.
            properties:
              availabilityGates:
                description: >-
                  Further conditions of the Cluster, which other controllers set, that must hold
                  for it to be Available.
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
              clusterNetwork:
                description: The ranges of pods and Services, for providers to read.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              controlPlaneEndpoint:
                description: The address of the API server. By default it is copied from a provider's object.
                properties:
                  host:
                    description: A host name or an IP address.
                    type: string
                  port:
                    default: 0
                    description: The port.
                    format: int32
                    maximum: 65535.0
                    minimum: 0
                    type: integer
                type: object
              controlPlaneRef:
                description: >-
                  A provider's object for a hosted control plane. One that is made of Machines is
                  refused.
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
                x-kubernetes-map-type: granular
              infrastructureRef:
                description: >-
                  A provider's object, such as an OpenStackCluster, for the networks and the
                  failure domains.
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
                x-kubernetes-map-type: granular
              paused:
                description: >-
                  If true, nothing is done about the Cluster or its Machines, here or by
                  providers.
                type: boolean
              topology:
                description: >-
                  A Cluster that has this is refused, since ClusterClasses need Cluster API's own
                  controller.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: >-
                  Available says whether the cluster and its workers can be used, and the others
                  say why not.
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
              controlPlane:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              controlPlaneReady:
                default: false
                description: In v1beta1, in place of initialization.controlPlaneInitialized.
                type: boolean
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              infrastructureReady:
                default: false
                description: In v1beta1, in place of initialization.infrastructureProvisioned.
                type: boolean
              initialization:
                description: What providers wait for. Neither field goes back.
                properties:
                  controlPlaneInitialized:
                    description: Whether there is an API server to join.
                    type: boolean
                  infrastructureProvisioned:
                    description: Whether the infrastructure provider has set the cluster up.
                    type: boolean
                type: object
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Pending, Provisioning, Provisioned or Deleting. Failed if the Cluster is
                  refused.
                type: string
              v1beta2:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              workers:
                description: The counts of the Machines.
                properties:
                  availableReplicas:
                    description: How many are Available.
                    format: int32
                    minimum: 0
                    type: integer
                  desiredReplicas:
                    description: How many machines are wanted.
                    format: int32
                    minimum: 0
                    type: integer
                  readyReplicas:
                    description: How many are Ready.
                    format: int32
                    minimum: 0
                    type: integer
                  replicas:
                    description: How many there are, those being deleted included.
                    format: int32
                    minimum: 0
                    type: integer
                  upToDateReplicas:
                    description: How many no rollout is going to replace.
                    format: int32
                    minimum: 0
                    type: integer
                type: object
            type: object
        type: object
    served: true
    storage: false
    subresources:
      status: {}
