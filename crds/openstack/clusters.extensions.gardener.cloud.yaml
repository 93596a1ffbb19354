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
  name: clusters.extensions.gardener.cloud
spec:
  group: extensions.gardener.cloud
  names:
    kind: Cluster
    plural: clusters
    singular: cluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A Cluster describes the cloud, for the objects in the namespace that it is
          named after.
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
            description: Whole objects of Gardener's own API, of which few fields are read.
            properties:
              cloudProfile:
                description: >-
                  A CloudProfile. Its spec.providerConfig is a CloudProfileConfig, and its
                  spec.machineTypes are the flavors that pools may use.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              seed:
                description: Not read.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              shoot:
                description: >-
                  A Shoot. Its spec.networking gives the cluster's address ranges, and
                  spec.hibernation.enabled scales to zero.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
