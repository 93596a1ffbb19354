apiVersion: extensions.gardener.cloud/v1alpha1
kind: Worker
metadata:
  name: pools
spec:
  type: openstack
  region: RegionOne
  secretRef: {name: cloudprovider}
  pools:
    - name: general
      # From `openstack flavor list` and `openstack availability zone list --compute`.
      machineType: c2-m4
      zones: [zone-a, zone-b]
      # Another version, machine type, volume or user data rolls the pool.
      machineImage: {name: node, version: "1.0.0"}
      userDataSecretRef: {name: user-data, key: userData}
      minimum: 2
      maximum: 2
      maxSurge: 2
      maxUnavailable: 0
