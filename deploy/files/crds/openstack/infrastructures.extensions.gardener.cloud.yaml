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
  name: infrastructures.extensions.gardener.cloud
spec:
  group: extensions.gardener.cloud
  names:
    kind: Infrastructure
    plural: infrastructures
    shortNames:
    - infra
    singular: infrastructure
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
          An Infrastructure is the router, network, subnet, security group and key pair
          of a cluster's nodes.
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
            description: Where the nodes' network is wanted. providerConfig is an InfrastructureConfig.
            properties:
              class:
                description: >-
                  The class of extension that is meant. Only objects with none, or with shoot,
                  are served.
                type: string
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
                description: >-
                  An SSH public key, in base64, for the nodes' key pair. Without one there is no
                  key pair.
                format: byte
                type: string
              type:
                description: The kind of cloud. Only objects of type openstack are served.
                type: string
            required:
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
              egressCIDRs:
                description: The addresses that the nodes' traffic leaves the router with.
                items:
                  type: string
                type: array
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
              networking:
                description: The cluster's address ranges.
                properties:
                  nodes:
                    description: The ranges of the nodes.
                    items:
                      type: string
                    type: array
                  pods:
                    description: The ranges of the pods.
                    items:
                      type: string
                    type: array
                  services:
                    description: The ranges of the Services.
                    items:
                      type: string
                    type: array
                type: object
              nodesCIDR:
                description: "Not set: see networking.nodes."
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
