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
  name: nodeclasses.machinist.dev
spec:
  group: machinist.dev
  names:
    categories:
    - karpenter
    kind: NodeClass
    plural: nodeclasses
    singular: nodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.machineClassRef.name
      name: MachineClass
      type: string
    - jsonPath: .status.instanceTypeCount
      name: Types
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A NodeClass says how the VMs of NodePools and NodeClaims are made. It cannot go
          while a NodeClaim uses it.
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
              How VMs are made, and how their kubelets are set up. An edit replaces the
              NodeClaims that no longer match.
            properties:
              clusterAPI:
                description: >-
                  The templates from which Cluster API's providers make the VMs. Each NodeClaim
                  gets a Machine.
                properties:
                  bootstrapRef:
                    description: A bootstrap provider's template. Another one replaces the Machines.
                    properties:
                      apiGroup:
                        description: The template's API group, with no version.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      kind:
                        description: The template's kind.
                        maxLength: 63
                        pattern: Template$
                        type: string
                      name:
                        description: The template's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - apiGroup
                    - kind
                    - name
                    type: object
                  clusterRef:
                    description: >-
                      The Cluster that the Machines join, which must be the one whose pods the
                      manager sees. The templates are in its namespace, and its failure domains are the zones.
                    properties:
                      name:
                        description: The name of the Cluster.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      namespace:
                        description: By default the manager's first --namespace, or else default.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                    x-kubernetes-validations:
                    - message: "clusterRef cannot change, since its Machines could not be found: make another NodeClass"
                      rule: self == oldSelf
                  infrastructureRefs:
                    description: >-
                      Infrastructure providers' templates. Each is an instance type of its name, and
                      taking one out replaces its Machines.
                    items:
                      properties:
                        apiGroup:
                          description: The template's API group, with no version.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                        kind:
                          description: The template's kind.
                          maxLength: 63
                          pattern: Template$
                          type: string
                        name:
                          description: The template's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                      required:
                      - apiGroup
                      - kind
                      - name
                      type: object
                    maxItems: 100
                    minItems: 1
                    type: array
                  version:
                    description: The Kubernetes version of the Machines. Another one replaces them.
                    maxLength: 256
                    pattern: ^v?(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)([-0-9a-zA-Z_\.+]*)?$
                    type: string
                required:
                - bootstrapRef
                - clusterRef
                - infrastructureRefs
                - version
                type: object
              kubelet:
                description: >-
                  Settings that the kubelet gets through the user data, and that decide what is
                  allocatable.
                properties:
                  clusterDNS:
                    description: The IP addresses of the cluster's DNS servers.
                    items:
                      pattern: ^[0-9a-fA-F.:]+$
                      type: string
                    type: array
                  containerRuntime:
                    description: >-
                      What <<CONTAINER_RUNTIME>> in the user data stands for. The default is
                      containerd.
                    pattern: ^[-A-Za-z0-9_./:]*$
                    type: string
                  cpuCFSQuota:
                    description: Whether CPU limits are enforced.
                    type: boolean
                  evictionHard:
                    additionalProperties:
                      maxLength: 64
                      pattern: >-
                        ^(([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?|(100([.]0*)?|[0-9]{1,2}([.][0-9]*)?|[.][0-9]+)%)$
                      type: string
                    description: >-
                      By signal, the quantity or percentage at which pods are evicted at once. A
                      signal that is not listed keeps the kubelet's default.
                    maxProperties: 6
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys must be among memory.available, nodefs.available, nodefs.inodesFree,
                        imagefs.available, imagefs.inodesFree, pid.available
                      rule: >-
                        self.all(key, key in ["memory.available", "nodefs.available",
                        "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree", "pid.available"])
                  evictionMaxPodGracePeriod:
                    description: The most seconds that a pod gets to end after a soft eviction.
                    format: int32
                    type: integer
                  evictionSoft:
                    additionalProperties:
                      maxLength: 64
                      pattern: >-
                        ^(([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?|(100([.]0*)?|[0-9]{1,2}([.][0-9]*)?|[.][0-9]+)%)$
                      type: string
                    description: >-
                      Those at which pods are evicted after a grace period. They do not lower what is
                      allocatable.
                    maxProperties: 6
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys must be among memory.available, nodefs.available, nodefs.inodesFree,
                        imagefs.available, imagefs.inodesFree, pid.available
                      rule: >-
                        self.all(key, key in ["memory.available", "nodefs.available",
                        "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree", "pid.available"])
                  evictionSoftGracePeriod:
                    additionalProperties:
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 1.5h or 2h30m
                        rule: >-
                          self.matches(r'^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$') && duration(self) == duration(self)
                    description: That grace period, for each signal of evictionSoft.
                    maxProperties: 6
                    type: object
                  imageGCHighThresholdPercent:
                    description: >-
                      The disk usage at which images are collected. The default is 85, or 5 above the
                      low threshold.
                    format: int32
                    maximum: 100.0
                    minimum: 0
                    type: integer
                  imageGCLowThresholdPercent:
                    description: >-
                      The disk usage at which that stops. The default is 80, or 5 below the high
                      threshold.
                    format: int32
                    maximum: 100.0
                    minimum: 0
                    type: integer
                  kubeReserved:
                    additionalProperties:
                      pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                      x-kubernetes-int-or-string: true
                    description: Those that are kept for the kubelet and the container runtime.
                    maxProperties: 4
                    type: object
                    x-kubernetes-validations:
                    - message: the keys must be among cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu", "memory", "ephemeral-storage", "pid"])
                    - message: no amount may be negative
                      rule: "self.all(key, type(self[key]) == int ? self[key] >= 0 : !self[key].startsWith('-'))"
                  maxPods:
                    description: The most pods on a Node. 0 is the default, which is the instance type's.
                    format: int32
                    minimum: 0
                    type: integer
                  podsPerCore:
                    description: If above 0, the most pods for each core.
                    format: int32
                    minimum: 0
                    type: integer
                  systemReserved:
                    additionalProperties:
                      pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                      x-kubernetes-int-or-string: true
                    description: >-
                      The cpu, memory, ephemeral-storage and pid that are kept for the operating
                      system.
                    maxProperties: 4
                    type: object
                    x-kubernetes-validations:
                    - message: the keys must be among cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu", "memory", "ephemeral-storage", "pid"])
                    - message: no amount may be negative
                      rule: "self.all(key, type(self[key]) == int ? self[key] >= 0 : !self[key].startsWith('-'))"
                type: object
                x-kubernetes-validations:
                - message: evictionSoft and evictionSoftGracePeriod must have the same keys
                  rule: >-
                    (!has(self.evictionSoft) || self.evictionSoft.all(key,
                    has(self.evictionSoftGracePeriod) && key in self.evictionSoftGracePeriod)) &&
                    (!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(key, has(self.evictionSoft) && key
                    in self.evictionSoft))
                - message: imageGCHighThresholdPercent must be above imageGCLowThresholdPercent
                  rule: "(has(self.imageGCHighThresholdPercent) ? self.imageGCHighThresholdPercent : 100) > (has(self.imageGCLowThresholdPercent) ? self.imageGCLowThresholdPercent : 0)"
              machineClassRef:
                description: >-
                  The MachineClass whose driver makes the VMs. The instance type and the zone are
                  chosen for each machine.
                properties:
                  name:
                    description: The name of the MachineClass.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  namespace:
                    description: By default the manager's first --namespace, or else default.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              openstack:
                description: The servers that the built-in OpenStack driver makes, with no MachineClass.
                properties:
                  cloudsSecretRef:
                    description: The Secret with the key clouds.yaml.
                    properties:
                      cloud:
                        description: The entry of clouds.yaml to use. It may be left out if there is only one.
                        type: string
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      namespace:
                        description: >-
                          A namespace that the manager serves. By default it is the manager's first
                          --namespace, or else default.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  configDrive:
                    description: >-
                      Whether the user data is on a config drive, for a network without a metadata
                      service.
                    type: boolean
                  dataVolumes:
                    description: >-
                      Further volumes, which are empty, are attached in this order, and are deleted
                      with their server.
                    items:
                      properties:
                        name:
                          description: The volume is called MACHINE-NAME, with this as the NAME.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                        sizeGiB:
                          description: The volume's size.
                          format: int32
                          minimum: 1.0
                          type: integer
                        type:
                          description: The name or ID of its volume type. By default Cinder chooses.
                          type: string
                        zone:
                          description: >-
                            Its availability zone in Cinder. By default it is the server's, if Cinder has a
                            zone of that name.
                          type: string
                      required:
                      - name
                      - sizeGiB
                      type: object
                    maxItems: 24
                    type: array
                  flavors:
                    description: >-
                      The flavors that new servers may have, as names or as patterns such as c* and
                      !*-old. By default they are all on which the image can boot.
                    items:
                      type: string
                    type: array
                  image:
                    description: The image. Servers are replaced when this selects another one.
                    properties:
                      id:
                        description: The image's ID.
                        type: string
                      name:
                        description: The name of exactly one active image.
                        type: string
                      tags:
                        description: Selects the newest active image that has all of these tags.
                        items:
                          type: string
                        minItems: 1
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - message: give exactly one of name, id and tags
                      rule: "[has(self.name), has(self.id), has(self.tags)].exists_one(set, set)"
                  join:
                    description: Has the manager write the user data.
                    properties:
                      kubeadm:
                        description: >-
                          Runs kubeadm join through cloud-init, with the endpoint and the CA of the
                          ConfigMap kube-public/cluster-info.
                        properties:
                          cloudControllerManager:
                            description: >-
                              Whether a cloud-controller-manager initialises the Nodes. By default that is so
                              if one holds the Lease kube-system/cloud-controller-manager.
                            type: boolean
                        type: object
                    required:
                    - kubeadm
                    type: object
                  keyPair:
                    description: The name of a key pair of the credentials' user.
                    type: string
                  metadata:
                    additionalProperties:
                      type: string
                    description: Metadata for the servers and their volumes.
                    type: object
                  networks:
                    description: A server gets one port in each of these networks, in this order.
                    items:
                      properties:
                        allowedAddressPairs:
                          description: >-
                            Further addresses or CIDRs that the port may send from, such as the pod range
                            of a CNI without an overlay.
                          items:
                            type: string
                          type: array
                        floatingIPNetwork:
                          description: The name or ID of the external network in which the port gets a floating IP.
                          type: string
                        id:
                          description: The network's ID.
                          type: string
                        name:
                          description: The network's name.
                          type: string
                        portSecurity:
                          description: Whether the port has port security. By default it is as in the network.
                          type: boolean
                        portType:
                          description: The port's vNIC type, such as direct for SR-IOV. The default is normal.
                          type: string
                        securityGroups:
                          description: The security groups of this port, in place of the class's.
                          items:
                            type: string
                          type: array
                        subnets:
                          description: >-
                            The names or IDs of the subnets that the port has an address in. For
                            dual-stack, name one of each IP family. By default Neutron chooses.
                          items:
                            type: string
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: give exactly one of name and id
                        rule: "[has(self.name), has(self.id)].exists_one(set, set)"
                    maxItems: 16
                    minItems: 1
                    type: array
                  region:
                    description: The region. By default it is the one in clouds.yaml, or the cloud's only one.
                    type: string
                  rootVolume:
                    description: A volume to boot from, in place of the flavor's disk.
                    properties:
                      sizeGiB:
                        description: The volume's size.
                        format: int32
                        minimum: 1.0
                        type: integer
                      type:
                        description: The name or ID of its volume type. By default Cinder chooses.
                        type: string
                      zone:
                        description: >-
                          Its availability zone in Cinder. By default it is the server's, if Cinder has a
                          zone of that name.
                        type: string
                    required:
                    - sizeGiB
                    type: object
                  securityGroups:
                    description: >-
                      The names or IDs of the security groups of every port that has port security.
                      By default it is the project's group named default.
                    items:
                      type: string
                    type: array
                  serverGroup:
                    description: The name or ID of an existing server group.
                    type: string
                  userDataSecretRef:
                    description: >-
                      The Secret with user data of your own, in which placeholders such as
                      <<BOOTSTRAP_TOKEN>> are filled in.
                    properties:
                      key:
                        description: The key that holds the user data. The default is userData.
                        type: string
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      namespace:
                        description: >-
                          By default the namespace of cloudsSecretRef. Another one needs
                          --secret-namespace.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  zones:
                    description: >-
                      The availability zones that new servers may be in. By default they are all of
                      the region's.
                    items:
                      type: string
                    type: array
                required:
                - cloudsSecretRef
                - image
                - networks
                type: object
                x-kubernetes-validations:
                - message: give exactly one of join and userDataSecretRef
                  rule: "[has(self.join), has(self.userDataSecretRef)].exists_one(set, set)"
            type: object
            x-kubernetes-validations:
            - message: give exactly one of machineClassRef, openstack and clusterAPI
              rule: "[has(self.machineClassRef), has(self.openstack), has(self.clusterAPI)].exists_one(set, set)"
            - message: "openstack cannot be removed, since its servers could not be deleted: make another NodeClass"
              rule: "!has(oldSelf.openstack) || has(self.openstack)"
            - message: "clusterAPI cannot be removed, since its Machines could not be deleted: make another NodeClass"
              rule: "!has(oldSelf.clusterAPI) || has(self.clusterAPI)"
          status:
            description: What the manager last saw.
            properties:
              conditions:
                description: Ready says whether VMs can be made.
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
              instanceTypeCount:
                description: How many instance types the driver offers.
                format: int32
                minimum: 0
                type: integer
              instanceTypes:
                description: The cheapest 200 of them, the cheapest first.
                items:
                  properties:
                    architecture:
                      default: ""
                      description: The value of the label kubernetes.io/arch.
                      type: string
                    capacity:
                      additionalProperties:
                        pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                        x-kubernetes-int-or-string: true
                      default: {}
                      description: What a VM has, before the kubelet reserves anything.
                      type: object
                    capacityTypes:
                      default: []
                      description: "How it is offered: on-demand, spot or reserved."
                      items:
                        type: string
                      type: array
                    name:
                      default: ""
                      description: The value of the label node.kubernetes.io/instance-type.
                      type: string
                    price:
                      default: ""
                      description: The driver's lowest price of an hour, before any NodeOverlay.
                      type: string
                    zones:
                      default: []
                      description: Where it is offered.
                      items:
                        type: string
                      type: array
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name must have at most 63 characters, since it becomes a label
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
