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
  name: machines.cluster.x-k8s.io
spec:
  group: cluster.x-k8s.io
  names:
    categories:
    - cluster-api
    kind: Machine
    plural: machines
    shortNames:
    - ma
    singular: machine
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.nodeRef.name
      name: Node Name
      type: string
    - jsonPath: .spec.providerID
      name: Provider ID
      priority: 10
      type: string
    - jsonPath: .status.failureDomain
      name: Failure domain
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Available")].status
      name: Available
      type: string
    - jsonPath: .status.conditions[?(@.type=="UpToDate")].status
      name: Up-to-date
      type: string
    - jsonPath: .status.addresses[?(@.type=="InternalIP")].address
      name: Internal-IP
      priority: 10
      type: string
    - jsonPath: .status.addresses[?(@.type=="ExternalIP")].address
      name: External-IP
      priority: 10
      type: string
    - jsonPath: .status.nodeInfo.osImage
      name: OS-Image
      priority: 10
      type: string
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
    - jsonPath: .spec.version
      name: Version
      type: string
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: A Machine is one VM and the Node on it. Deleting it drains the Node first.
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
            description: Which VM is wanted, and how long its deletion may wait.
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
                    x-kubernetes-map-type: granular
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
                x-kubernetes-map-type: granular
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
          status:
            description: What the manager last saw and did.
            properties:
              addresses:
                description: The VM's addresses.
                items:
                  properties:
                    address:
                      description: The name or IP address.
                      type: string
                    type:
                      description: Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
                      type: string
                  required:
                  - address
                  - type
                  type: object
                type: array
              bootstrapReady:
                description: In v1beta1, in place of initialization.bootstrapDataSecretCreated.
                type: boolean
              certificatesExpiryDate:
                description: Set by a control plane's provider.
                format: date-time
                type: string
              conditions:
                description: "Upstream's, and three more: Held while something outside the Machine stops it, DrainBlocked, and Failed for a final failure, after which only a MachineHealthCheck replaces the Machine."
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
              deletion:
                description: When the steps of its deletion began.
                properties:
                  nodeDrainStartTime:
                    description: Where the timeout of the drain counts from.
                    format: date-time
                    type: string
                  waitForNodeVolumeDetachStartTime:
                    description: Where the timeout for volumes counts from.
                    format: date-time
                    type: string
                  waitForPreDrainHookStartTime:
                    description: When a pre-drain hook was first waited for.
                    format: date-time
                    type: string
                  waitForPreTerminateHookStartTime:
                    description: When a pre-terminate hook was first waited for.
                    format: date-time
                    type: string
                type: object
              deprecated:
                description: >-
                  In v1beta2, failureReason and failureMessage are here under v1beta1, where the
                  Cluster Autoscaler reads them.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failureDomain:
                description: The zone that the VM is in.
                type: string
              failureMessage:
                description: In v1beta1, the message of the condition Failed.
                type: string
              failureReason:
                description: In v1beta1, the reason of the condition Failed.
                type: string
              infrastructureReady:
                description: In v1beta1, in place of initialization.infrastructureProvisioned.
                type: boolean
              initialization:
                description: What has been done for the Machine. Neither field goes back.
                properties:
                  bootstrapDataSecretCreated:
                    description: Whether there is user data.
                    type: boolean
                  infrastructureProvisioned:
                    description: Whether the VM has been made.
                    type: boolean
                type: object
              lastUpdated:
                description: When the phase last changed.
                format: date-time
                type: string
              nodeInfo:
                description: A copy of the Node's.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              nodeRef:
                description: The Node, once it has registered.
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
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Pending, Provisioning once there is user data, Provisioned once there is a VM,
                  and Running once there is a Node, however healthy. Failed if a provider says so,
                  and Deleting.
                type: string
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
        - message: >-
            spec.bootstrap needs a configRef or a dataSecretName, unless infrastructureRef
            is a MachineTemplate
          rule: >-
            has(self.spec.bootstrap.configRef) || has(self.spec.bootstrap.dataSecretName)
            || has(self.spec.infrastructureRef.kind) && self.spec.infrastructureRef.kind ==
            'MachineTemplate'
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.nodeRef.name
      name: NodeName
      type: string
    - jsonPath: .spec.providerID
      name: ProviderID
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.version
      name: Version
      type: string
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A Machine is one VM and the Node on it. Deleting it drains the Node first.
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
            description: Which VM is wanted, and how long its deletion may wait.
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
                    x-kubernetes-map-type: granular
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
                x-kubernetes-map-type: granular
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
          status:
            description: What the manager last saw and did.
            properties:
              addresses:
                description: The VM's addresses.
                items:
                  properties:
                    address:
                      description: The name or IP address.
                      type: string
                    type:
                      description: Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
                      type: string
                  required:
                  - address
                  - type
                  type: object
                type: array
              bootstrapReady:
                default: false
                description: In v1beta1, in place of initialization.bootstrapDataSecretCreated.
                type: boolean
              certificatesExpiryDate:
                description: Set by a control plane's provider.
                format: date-time
                type: string
              conditions:
                description: "Upstream's, and three more: Held while something outside the Machine stops it, DrainBlocked, and Failed for a final failure, after which only a MachineHealthCheck replaces the Machine."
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
              deletion:
                description: When the steps of its deletion began.
                properties:
                  nodeDrainStartTime:
                    description: Where the timeout of the drain counts from.
                    format: date-time
                    type: string
                  waitForNodeVolumeDetachStartTime:
                    description: Where the timeout for volumes counts from.
                    format: date-time
                    type: string
                  waitForPreDrainHookStartTime:
                    description: When a pre-drain hook was first waited for.
                    format: date-time
                    type: string
                  waitForPreTerminateHookStartTime:
                    description: When a pre-terminate hook was first waited for.
                    format: date-time
                    type: string
                type: object
              deprecated:
                description: >-
                  In v1beta2, failureReason and failureMessage are here under v1beta1, where the
                  Cluster Autoscaler reads them.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failureDomain:
                description: The zone that the VM is in.
                type: string
              failureMessage:
                description: In v1beta1, the message of the condition Failed.
                type: string
              failureReason:
                description: In v1beta1, the reason of the condition Failed.
                type: string
              infrastructureReady:
                default: false
                description: In v1beta1, in place of initialization.infrastructureProvisioned.
                type: boolean
              initialization:
                description: What has been done for the Machine. Neither field goes back.
                properties:
                  bootstrapDataSecretCreated:
                    description: Whether there is user data.
                    type: boolean
                  infrastructureProvisioned:
                    description: Whether the VM has been made.
                    type: boolean
                type: object
              lastUpdated:
                description: When the phase last changed.
                format: date-time
                type: string
              nodeInfo:
                description: A copy of the Node's.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              nodeRef:
                description: The Node, once it has registered.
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
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              phase:
                description: >-
                  Pending, Provisioning once there is user data, Provisioned once there is a VM,
                  and Running once there is a Node, however healthy. Failed if a provider says so,
                  and Deleting.
                type: string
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
        - message: >-
            spec.bootstrap needs a configRef or a dataSecretName, unless infrastructureRef
            is a MachineTemplate
          rule: >-
            has(self.spec.bootstrap.configRef) || has(self.spec.bootstrap.dataSecretName)
            || has(self.spec.infrastructureRef.kind) && self.spec.infrastructureRef.kind ==
            'MachineTemplate'
    served: true
    storage: false
    subresources:
      status: {}
