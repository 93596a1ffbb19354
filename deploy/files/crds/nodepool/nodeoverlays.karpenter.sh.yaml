---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: nodepool
  name: nodeoverlays.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeOverlay
    plural: nodeoverlays
    shortNames:
    - overlays
    singular: nodeoverlay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A NodeOverlay corrects the prices and the extended resources that NodePools
          plan with. It changes no Node.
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
            description: What to change, and on which instance types and offerings.
            properties:
              capacity:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: >-
                  Extended resources that the Nodes will have, from a device plugin or the
                  kubelet.
                maxProperties: 100
                type: object
                x-kubernetes-validations:
                - message: only extended resources can be added
                  rule: self.all(key, !(key in ["cpu", "memory", "ephemeral-storage", "pods", "nodes"]))
              price:
                description: The price of an hour, in place of the driver's.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a number such as "0.25"
                  rule: self.matches('^[0-9]{1,9}([.][0-9]+)?$')
              priceAdjustment:
                description: Instead, a signed amount or percentage to add to the driver's price.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a signed amount or percentage, such as "+0.1" or "-20%", down to "-100%"
                  rule: >-
                    self.matches('^([-+]([0-9]{0,9}[.])?[0-9]+|[+]([0-9]{0,9}[.])?[0-9]+%|-[0-9]{1,2}([.][0-9]+)?%|-100%)$')
              requirements:
                description: On the labels of instance types, of offerings and of the NodePool.
                items:
                  properties:
                    key:
                      description: The Node's label to look at.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    minValues:
                      description: >-
                        A machine is launched only if the instance types that would do for its pods
                        have this many different values.
                      format: int32
                      maximum: 50.0
                      minimum: 1.0
                      type: integer
                    operator:
                      description: >-
                        In and NotIn compare the label with the values, and Gt, Lt, Gte and Lte with
                        one whole number.
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                      type: string
                    values:
                      description: The values to compare with.
                      items:
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                        type: string
                      type: array
                  required:
                  - key
                  - operator
                  type: object
                  x-kubernetes-validations:
                  - message: >-
                      kubernetes.io/hostname and the keys in karpenter.sh are restricted, except for
                      karpenter.sh/capacity-type
                    rule: >-
                      self.key == 'karpenter.sh/nodepool' || (self.key ==
                      'karpenter.sh/capacity-type' || self.key != 'kubernetes.io/hostname' &&
                      !self.key.matches('^[^/]*karpenter[.]sh(/|$)'))
                  - message: In needs at least one value
                    rule: self.operator != 'In' || has(self.values) && size(self.values) > 0
                  - message: Gt, Lt, Gte and Lte need exactly one value, a whole number of 0 or more
                    rule: "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1 && self.values[0].matches('^[0-9]{1,18}$')"
                  - message: In needs at least as many values as minValues
                    rule: >-
                      self.operator != 'In' || !has(self.minValues) || has(self.values) &&
                      size(self.values) >= self.minValues
                maxItems: 100
                type: array
                x-kubernetes-validations:
                - message: NotIn needs at least one value, and there is no minValues here
                  rule: >-
                    self.all(each, !has(each.minValues) && (each.operator != 'NotIn' ||
                    has(each.values) && size(each.values) > 0))
              weight:
                description: Of the overlays that set the same thing, the one with the highest weight does.
                format: int32
                maximum: 10000.0
                minimum: 1.0
                type: integer
            required:
            - requirements
            type: object
            x-kubernetes-validations:
            - message: price and priceAdjustment cannot be set together
              rule: "!has(self.price) || !has(self.priceAdjustment)"
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: >-
                  ValidationSucceeded and Ready are False if it is invalid, or conflicts with
                  another of the same weight.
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
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
