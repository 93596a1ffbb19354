---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    machinist/api: gardener
  name: machineclasses.machine.sapcloud.io
spec:
  group: machine.sapcloud.io
  names:
    kind: MachineClass
    plural: machineclasses
    shortNames:
    - mcc
    singular: machineclass
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A MachineClass says how to make a VM. Editing one changes no existing machine,
          unless that is a Provisioner's.
        properties:
          apiVersion:
            description: The API group and version.
            type: string
          credentialsSecretRef:
            description: A Secret with the cloud's credentials. Its keys win over those of secretRef.
            properties:
              name:
                description: The Secret's name.
                type: string
              namespace:
                description: "The Secret's namespace: the class's own, which is the default, or one that --secret-namespace allows."
                type: string
            type: object
            x-kubernetes-map-type: atomic
          kind:
            description: The kind of object.
            type: string
          metadata:
            type: object
          nodeTemplate:
            description: What a Node of this class looks like, known before any exists.
            properties:
              architecture:
                description: The processor architecture, such as amd64 or arm64.
                type: string
              capacity:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: The Node's resources, such as cpu, memory and gpu.
                type: object
              instanceType:
                description: >-
                  The instance type. It labels a Node for which neither the cloud nor the driver
                  names one.
                type: string
              region:
                description: >-
                  The region. It labels a Node for which neither the cloud nor the driver names
                  one.
                type: string
              virtualCapacity:
                additionalProperties:
                  pattern: ^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$
                  x-kubernetes-int-or-string: true
                description: Resources that the Node is to advertise although no hardware backs them.
                type: object
              zone:
                description: The zone. It labels a Node for which neither the cloud nor the driver names one.
                type: string
            required:
            - capacity
            - instanceType
            - region
            - zone
            type: object
            x-kubernetes-preserve-unknown-fields: true
          provider:
            description: "The driver that makes the VMs: OpenStack, a NAME that the manager was given with --driver, or NAME//ADDRESS for one that listens on a loopback address or a Unix socket."
            type: string
          providerSpec:
            description: Settings for the driver, which gets them unchanged.
            type: object
            x-kubernetes-preserve-unknown-fields: true
          secretRef:
            description: >-
              A Secret whose `userData` key boots the VM. <<MACHINE_NAME>> and
              <<BOOTSTRAP_TOKEN>> in it are filled in. Its other keys go to the driver.
            properties:
              name:
                description: The Secret's name.
                type: string
              namespace:
                description: "The Secret's namespace: the class's own, which is the default, or one that --secret-namespace allows."
                type: string
            type: object
            x-kubernetes-map-type: atomic
        type: object
    served: true
    storage: true
