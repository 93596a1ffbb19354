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
                      apiVersion:
                        description: The object's API group and version.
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
              failureDomain:
                description: The zone.
                type: string
              infrastructureRef:
                description: "What makes the VM: a MachineTemplate of machine.sapcloud.io, or a provider's object (in a template, its template)."
                properties:
                  apiVersion:
                    description: The object's API group and version.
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
              nodeDeletionTimeout:
                description: >-
                  How long deleting the Node is tried before it is left behind. The default is
                  10s, and 0s is for ever.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1.5h or 2h30m
                  rule: >-
                    self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
              nodeDrainTimeout:
                description: >-
                  How long pods are evicted before the deletion goes on regardless. By default,
                  and for 0s, there is no limit.
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1.5h or 2h30m
                  rule: >-
                    self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
              nodeVolumeDetachTimeout:
                description: >-
                  How long volumes may take to detach after that. By default, and for 0s, there
                  is no limit.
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
                description: "Passed on, and not applied: they bear only on v1beta2's conditions."
                items:
                  properties:
                    conditionType:
                      description: One of the Machine's conditions.
                      type: string
                    polarity:
                      description: Positive or Negative.
                      type: string
                  required:
                  - conditionType
                  type: object
                maxItems: 32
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
                description: Whether there is user data.
                type: boolean
              certificatesExpiryDate:
                description: Set by a control plane's provider.
                format: date-time
                type: string
              conditions:
                description: >-
                  Upstream's, and Held, which is True while something outside the Machine stops
                  it.
                items:
                  properties:
                    lastTransitionTime:
                      description: When its status or its reason last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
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
                    description: Where nodeDrainTimeout counts from.
                    format: date-time
                    type: string
                  waitForNodeVolumeDetachStartTime:
                    description: Where nodeVolumeDetachTimeout counts from.
                    format: date-time
                    type: string
                type: object
              failureMessage:
                description: That failure, for people.
                type: string
              failureReason:
                description: A final failure, as one word. Only a MachineHealthCheck replaces such a Machine.
                type: string
              infrastructureReady:
                default: false
                description: Whether the VM has been made. It never goes back.
                type: boolean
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
                  apiVersion:
                    description: The object's API group and version.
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
