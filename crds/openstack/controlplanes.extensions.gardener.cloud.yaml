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
  name: controlplanes.extensions.gardener.cloud
spec:
  group: extensions.gardener.cloud
  names:
    kind: ControlPlane
    plural: controlplanes
    shortNames:
    - cp
    singular: controlplane
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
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
          A ControlPlane is the Secrets that configure the cloud-controller-manager and
          the Cinder CSI driver.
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
            description: >-
              What the cloud provider's configuration is made from. providerConfig is a
              ControlPlaneConfig.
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
