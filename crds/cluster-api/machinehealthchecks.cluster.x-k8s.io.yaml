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
  name: machinehealthchecks.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: MachineHealthCheck
    plural: machinehealthchecks
    shortNames:
    - mhc
    - mhcs
    singular: machinehealthcheck
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.expectedMachines
      name: Replicas
      type: integer
    - jsonPath: .status.currentHealthy
      name: Healthy
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Paused")].status
      name: Paused
      priority: 10
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: A MachineHealthCheck has unhealthy Machines replaced. Nothing else does.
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
            description: Which machines are watched, and when one is given up.
            properties:
              checks:
                description: When a Machine is unhealthy.
                properties:
                  nodeStartupTimeoutSeconds:
                    description: How long a Machine may be without a Node. The default is 600, and 0 is for ever.
                    format: int32
                    minimum: 0
                    type: integer
                  unhealthyMachineConditions:
                    description: >-
                      A Machine is unhealthy once any of its own conditions has lasted for its
                      timeout.
                    items:
                      properties:
                        status:
                          description: The status that is unhealthy.
                          type: string
                        timeoutSeconds:
                          description: How long it may last.
                          format: int32
                          minimum: 0
                          type: integer
                        type:
                          description: The type of a condition.
                          type: string
                      required:
                      - status
                      - timeoutSeconds
                      - type
                      type: object
                    maxItems: 100
                    type: array
                  unhealthyNodeConditions:
                    description: >-
                      A Machine is unhealthy once any of these conditions of its Node has lasted for
                      its timeout.
                    items:
                      properties:
                        status:
                          description: The status that is unhealthy.
                          type: string
                        timeoutSeconds:
                          description: How long it may last.
                          format: int32
                          minimum: 0
                          type: integer
                        type:
                          description: The type of a condition.
                          type: string
                      required:
                      - status
                      - timeoutSeconds
                      - type
                      type: object
                    maxItems: 100
                    type: array
                type: object
              clusterName:
                description: The cluster whose machines are watched.
                maxLength: 63
                minLength: 1
                type: string
              maxUnhealthy:
                description: In v1beta1, in place of remediation.triggerIf.unhealthyLessThanOrEqualTo.
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a count such as 2 or a percentage such as "25%"
                  rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
              nodeStartupTimeout:
                description: In v1beta1, in place of checks.nodeStartupTimeoutSeconds.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1.5h or 2h30m
                  rule: >-
                    self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
              remediation:
                description: When and how unhealthy Machines are remediated.
                properties:
                  templateRef:
                    description: >-
                      A provider's template. A clone of it is made for each unhealthy Machine,
                      instead of replacing that.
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
                  triggerIf:
                    description: >-
                      A limit on the unhealthy machines. Without it, the manager's own limit on
                      machines that fail together applies.
                    properties:
                      unhealthyInRange:
                        description: "Like [1-3]: remediate only while the number of machines that are not healthy is within it. It wins over the other limit."
                        maxLength: 32
                        pattern: ^\[[0-9]+-[0-9]+\]$
                        type: string
                      unhealthyLessThanOrEqualTo:
                        description: >-
                          Nothing is remediated while more machines than this count or percentage are not
                          healthy.
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                type: object
              remediationTemplate:
                description: In v1beta1, in place of remediation.templateRef.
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
              selector:
                description: Which of its Machines are watched. It may not be empty.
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
                x-kubernetes-map-type: atomic
              unhealthyConditions:
                description: In v1beta1, in place of checks.unhealthyNodeConditions.
                items:
                  properties:
                    status:
                      description: The status that is unhealthy.
                      type: string
                    timeout:
                      description: How long it may last.
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    type:
                      description: The type of a condition.
                      type: string
                  required:
                  - status
                  - timeout
                  - type
                  type: object
                maxItems: 100
                type: array
              unhealthyMachineConditions:
                description: In v1beta1, in place of checks.unhealthyMachineConditions.
                items:
                  properties:
                    status:
                      description: The status that is unhealthy.
                      type: string
                    timeout:
                      description: How long it may last.
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    type:
                      description: The type of a condition.
                      type: string
                  required:
                  - status
                  - timeout
                  - type
                  type: object
                maxItems: 100
                type: array
              unhealthyRange:
                description: In v1beta1, in place of remediation.triggerIf.unhealthyInRange.
                maxLength: 32
                pattern: ^\[[0-9]+-[0-9]+\]$
                type: string
            required:
            - clusterName
            - selector
            type: object
            x-kubernetes-validations:
            - message: "checks.unhealthyNodeConditions takes the place of v1beta1's unhealthyConditions: remove one of them"
              rule: "!self.?checks.?unhealthyNodeConditions.hasValue() || !self.?unhealthyConditions.hasValue()"
            - message: "checks.unhealthyMachineConditions takes the place of v1beta1's unhealthyMachineConditions: remove one of them"
              rule: "!self.?checks.?unhealthyMachineConditions.hasValue() || !self.?unhealthyMachineConditions.hasValue()"
            - message: "checks.nodeStartupTimeoutSeconds takes the place of v1beta1's nodeStartupTimeout: remove one of them"
              rule: "!self.?checks.?nodeStartupTimeoutSeconds.hasValue() || !self.?nodeStartupTimeout.hasValue()"
            - message: "remediation.triggerIf takes the place of v1beta1's maxUnhealthy: remove one of them"
              rule: "!self.?remediation.?triggerIf.hasValue() || !self.?maxUnhealthy.hasValue()"
            - message: "remediation.triggerIf takes the place of v1beta1's unhealthyRange: remove one of them"
              rule: "!self.?remediation.?triggerIf.hasValue() || !self.?unhealthyRange.hasValue()"
            - message: "remediation.templateRef takes the place of v1beta1's remediationTemplate: remove one of them"
              rule: "!self.?remediation.?templateRef.hasValue() || !self.?remediationTemplate.hasValue()"
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: RemediationAllowed says why nothing is remediated, if that is so.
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
              currentHealthy:
                description: How many of them are healthy.
                format: int32
                minimum: 0
                type: integer
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              expectedMachines:
                description: How many Machines are watched.
                format: int32
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              remediationsAllowed:
                description: How many more may turn unhealthy before remediation stops.
                format: int32
                minimum: 0
                type: integer
              targets:
                description: The Machines' names.
                items:
                  type: string
                type: array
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
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.expectedMachines
      name: ExpectedMachines
      type: integer
    - jsonPath: .spec.maxUnhealthy
      name: MaxUnhealthy
      type: string
    - jsonPath: .status.currentHealthy
      name: CurrentHealthy
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A MachineHealthCheck has unhealthy Machines replaced. Nothing else does.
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
            description: Which machines are watched, and when one is given up.
            properties:
              checks:
                description: When a Machine is unhealthy.
                properties:
                  nodeStartupTimeoutSeconds:
                    description: How long a Machine may be without a Node. The default is 600, and 0 is for ever.
                    format: int32
                    minimum: 0
                    type: integer
                  unhealthyMachineConditions:
                    description: >-
                      A Machine is unhealthy once any of its own conditions has lasted for its
                      timeout.
                    items:
                      properties:
                        status:
                          description: The status that is unhealthy.
                          type: string
                        timeoutSeconds:
                          description: How long it may last.
                          format: int32
                          minimum: 0
                          type: integer
                        type:
                          description: The type of a condition.
                          type: string
                      required:
                      - status
                      - timeoutSeconds
                      - type
                      type: object
                    maxItems: 100
                    type: array
                  unhealthyNodeConditions:
                    description: >-
                      A Machine is unhealthy once any of these conditions of its Node has lasted for
                      its timeout.
                    items:
                      properties:
                        status:
                          description: The status that is unhealthy.
                          type: string
                        timeoutSeconds:
                          description: How long it may last.
                          format: int32
                          minimum: 0
                          type: integer
                        type:
                          description: The type of a condition.
                          type: string
                      required:
                      - status
                      - timeoutSeconds
                      - type
                      type: object
                    maxItems: 100
                    type: array
                type: object
              clusterName:
                description: The cluster whose machines are watched.
                maxLength: 63
                minLength: 1
                type: string
              maxUnhealthy:
                description: In v1beta1, in place of remediation.triggerIf.unhealthyLessThanOrEqualTo.
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a count such as 2 or a percentage such as "25%"
                  rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
              nodeStartupTimeout:
                description: In v1beta1, in place of checks.nodeStartupTimeoutSeconds.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1.5h or 2h30m
                  rule: >-
                    self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
              remediation:
                description: When and how unhealthy Machines are remediated.
                properties:
                  templateRef:
                    description: >-
                      A provider's template. A clone of it is made for each unhealthy Machine,
                      instead of replacing that.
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
                  triggerIf:
                    description: >-
                      A limit on the unhealthy machines. Without it, the manager's own limit on
                      machines that fail together applies.
                    properties:
                      unhealthyInRange:
                        description: "Like [1-3]: remediate only while the number of machines that are not healthy is within it. It wins over the other limit."
                        maxLength: 32
                        pattern: ^\[[0-9]+-[0-9]+\]$
                        type: string
                      unhealthyLessThanOrEqualTo:
                        description: >-
                          Nothing is remediated while more machines than this count or percentage are not
                          healthy.
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a count such as 2 or a percentage such as "25%"
                          rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')"
                    type: object
                type: object
              remediationTemplate:
                description: In v1beta1, in place of remediation.templateRef.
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
              selector:
                description: Which of its Machines are watched. It may not be empty.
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
                x-kubernetes-map-type: atomic
              unhealthyConditions:
                description: In v1beta1, in place of checks.unhealthyNodeConditions.
                items:
                  properties:
                    status:
                      description: The status that is unhealthy.
                      type: string
                    timeout:
                      description: How long it may last.
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    type:
                      description: The type of a condition.
                      type: string
                  required:
                  - status
                  - timeout
                  - type
                  type: object
                maxItems: 100
                type: array
              unhealthyMachineConditions:
                description: In v1beta1, in place of checks.unhealthyMachineConditions.
                items:
                  properties:
                    status:
                      description: The status that is unhealthy.
                      type: string
                    timeout:
                      description: How long it may last.
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    type:
                      description: The type of a condition.
                      type: string
                  required:
                  - status
                  - timeout
                  - type
                  type: object
                maxItems: 100
                type: array
              unhealthyRange:
                description: In v1beta1, in place of remediation.triggerIf.unhealthyInRange.
                maxLength: 32
                pattern: ^\[[0-9]+-[0-9]+\]$
                type: string
            required:
            - clusterName
            - selector
            type: object
            x-kubernetes-validations:
            - message: "checks.unhealthyNodeConditions takes the place of v1beta1's unhealthyConditions: remove one of them"
              rule: "!self.?checks.?unhealthyNodeConditions.hasValue() || !self.?unhealthyConditions.hasValue()"
            - message: "checks.unhealthyMachineConditions takes the place of v1beta1's unhealthyMachineConditions: remove one of them"
              rule: "!self.?checks.?unhealthyMachineConditions.hasValue() || !self.?unhealthyMachineConditions.hasValue()"
            - message: "checks.nodeStartupTimeoutSeconds takes the place of v1beta1's nodeStartupTimeout: remove one of them"
              rule: "!self.?checks.?nodeStartupTimeoutSeconds.hasValue() || !self.?nodeStartupTimeout.hasValue()"
            - message: "remediation.triggerIf takes the place of v1beta1's maxUnhealthy: remove one of them"
              rule: "!self.?remediation.?triggerIf.hasValue() || !self.?maxUnhealthy.hasValue()"
            - message: "remediation.triggerIf takes the place of v1beta1's unhealthyRange: remove one of them"
              rule: "!self.?remediation.?triggerIf.hasValue() || !self.?unhealthyRange.hasValue()"
            - message: "remediation.templateRef takes the place of v1beta1's remediationTemplate: remove one of them"
              rule: "!self.?remediation.?templateRef.hasValue() || !self.?remediationTemplate.hasValue()"
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: RemediationAllowed says why nothing is remediated, if that is so.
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
              currentHealthy:
                description: How many of them are healthy.
                format: int32
                minimum: 0
                type: integer
              deprecated:
                description: Not written.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              expectedMachines:
                description: How many Machines are watched.
                format: int32
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              remediationsAllowed:
                description: How many more may turn unhealthy before remediation stops.
                format: int32
                minimum: 0
                type: integer
              targets:
                description: The Machines' names.
                items:
                  type: string
                type: array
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
    storage: false
    subresources:
      status: {}
