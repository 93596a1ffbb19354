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
  name: machinedrainrules.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: MachineDrainRule
    plural: machinedrainrules
    singular: machinedrainrule
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.drain.behavior
      name: Behavior
      type: string
    - jsonPath: .spec.drain.order
      name: Order
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: >-
          A MachineDrainRule says how a drain treats some pods. Of the rules that match a
          pod, the first by name wins.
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
            description: Which pods are treated how, on which Machines.
            properties:
              drain:
                description: What a drain does with the pods.
                properties:
                  behavior:
                    description: >-
                      Drain evicts the pods, Skip leaves them to end with the VM, and WaitCompleted
                      waits until they have finished.
                    enum:
                    - Drain
                    - Skip
                    - WaitCompleted
                    type: string
                  order:
                    description: >-
                      The pods of one order must be gone before those of a higher one are evicted.
                      Other pods have 0.
                    format: int32
                    type: integer
                required:
                - behavior
                type: object
                x-kubernetes-validations:
                - message: only the behavior Drain has an order
                  rule: "!has(self.order) || self.behavior == 'Drain'"
              machines:
                description: >-
                  The Machines, in this namespace, that the rule is for. Any entry will do, and
                  without a list it is for all.
                items:
                  properties:
                    clusterSelector:
                      description: The labels of its Cluster must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                    selector:
                      description: The Machine's labels must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                  type: object
                maxItems: 32
                type: array
              pods:
                description: >-
                  The pods that the rule is for. Any entry will do, and without a list it is for
                  all.
                items:
                  properties:
                    namespaceSelector:
                      description: The labels of its namespace must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                    selector:
                      description: The pod's labels must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                  type: object
                maxItems: 32
                type: array
            required:
            - drain
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
  - additionalPrinterColumns:
    - jsonPath: .spec.drain.behavior
      name: Behavior
      type: string
    - jsonPath: .spec.drain.order
      name: Order
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineDrainRule says how a drain treats some pods. Of the rules that match a
          pod, the first by name wins.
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
            description: Which pods are treated how, on which Machines.
            properties:
              drain:
                description: What a drain does with the pods.
                properties:
                  behavior:
                    description: >-
                      Drain evicts the pods, Skip leaves them to end with the VM, and WaitCompleted
                      waits until they have finished.
                    enum:
                    - Drain
                    - Skip
                    - WaitCompleted
                    type: string
                  order:
                    description: >-
                      The pods of one order must be gone before those of a higher one are evicted.
                      Other pods have 0.
                    format: int32
                    type: integer
                required:
                - behavior
                type: object
                x-kubernetes-validations:
                - message: only the behavior Drain has an order
                  rule: "!has(self.order) || self.behavior == 'Drain'"
              machines:
                description: >-
                  The Machines, in this namespace, that the rule is for. Any entry will do, and
                  without a list it is for all.
                items:
                  properties:
                    clusterSelector:
                      description: The labels of its Cluster must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                    selector:
                      description: The Machine's labels must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                  type: object
                maxItems: 32
                type: array
              pods:
                description: >-
                  The pods that the rule is for. Any entry will do, and without a list it is for
                  all.
                items:
                  properties:
                    namespaceSelector:
                      description: The labels of its namespace must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                    selector:
                      description: The pod's labels must match this.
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
                          description: Labels that must all be present, with these values.
                          maxProperties: 64
                          type: object
                      type: object
                      x-kubernetes-map-type: atomic
                  type: object
                maxItems: 32
                type: array
            required:
            - drain
            type: object
        required:
        - spec
        type: object
    served: true
    storage: false
