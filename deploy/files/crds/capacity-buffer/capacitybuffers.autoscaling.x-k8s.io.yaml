---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: capacity-buffer
  name: capacitybuffers.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  names:
    categories:
    - autoscaling
    kind: CapacityBuffer
    plural: capacitybuffers
    shortNames:
    - cb
    singular: capacitybuffer
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.provisioningStrategy
      name: Strategy
      type: string
    - jsonPath: .status.podTemplateRef.name
      name: PodTemplate
      type: string
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.conditions[*].type
      name: ConditionsType
      type: string
    - jsonPath: .status.conditions[*].status
      name: ConditionsStatus
      type: string
    - jsonPath: .status.conditions[*].reason
      name: ConditionsReason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Provisioning")].reason
      name: Provisioning
      type: string
    - jsonPath: .status.conditions[?(@.type=="Limited")].reason
      name: Limited
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A CapacityBuffer keeps room on the nodes, so that pods that do not exist yet
          need not wait for a VM.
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
            description: The shape of the pods to keep room for, and their number.
            properties:
              limits:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: >-
                  The most that the pods may ask for together. Without replicas or percentage, it
                  is as many pods as fit in this.
                type: object
              percentage:
                description: >-
                  A share of the scalableRef's replicas, rounded up. Beside replicas, the larger
                  of the two holds.
                format: int32
                minimum: 0
                type: integer
              podTemplateRef:
                description: A PodTemplate in the same namespace, which has the pods' shape.
                properties:
                  name:
                    description: The name of the object.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              provisioningStrategy:
                default: buffer.x-k8s.io/active-capacity
                description: A buffer of any strategy but the default is left to another controller.
                type: string
              replicas:
                description: How many pods to keep room for.
                format: int32
                minimum: 0
                type: integer
              scalableRef:
                description: >-
                  Instead, a Deployment, StatefulSet or ReplicaSet in the same namespace, whose
                  template has it.
                properties:
                  apiGroup:
                    description: The group of the workload, which is apps.
                    type: string
                  kind:
                    description: Deployment, StatefulSet or ReplicaSet.
                    minLength: 1
                    type: string
                  name:
                    description: The name of the workload.
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
            type: object
            x-kubernetes-validations:
            - message: If podTemplateRef is set, replicas or limits must also be set
              rule: "!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)"
            - message: You must define either PodTemplateRef or ScalableRef, but not both
              rule: "!(has(self.podTemplateRef) && has(self.scalableRef))"
          status:
            description: What the manager last planned.
            properties:
              conditions:
                description: >-
                  ReadyForProvisioning says whether the spec is resolved, and Provisioning
                  whether all pods have room on ready nodes. Limited is there while some get none, and
                  says why.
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
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: What the condition is about.
                      type: string
                  required:
                  - lastTransitionTime
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              podTemplateGeneration:
                description: The generation of that PodTemplate.
                format: int64
                type: integer
              podTemplateRef:
                description: The PodTemplate that the pods have their shape from.
                properties:
                  name:
                    description: The name of the object.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              provisioningStrategy:
                description: The strategy that is in use.
                type: string
              replicas:
                description: How many pods have room, or are getting it.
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
      status: {}
