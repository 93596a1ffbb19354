# Servers for pending pods, of whichever flavor is cheapest. Fill in the network and the image.
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata:
  name: nodes
  annotations:
    machinist/zones: zone-a,zone-b
provider: OpenStack
providerSpec:
  apiVersion: openstack.machine.gardener.cloud/v1alpha1
  kind: MachineProviderConfig
  spec:
    region: RegionOne
    # These two must exist. Each server gets a zone and a flavor of its own.
    availabilityZone: zone-a
    flavorName: c1-m2
    imageName: node-image
    networkID: NETWORK_ID
    podNetworkCIDRs: [10.244.0.0/16]
    tags: {kubernetes.io-cluster-mine: "1", kubernetes.io-role-node: "1"}
secretRef:
  name: user-data
credentialsSecretRef:
  name: cloudprovider
---
apiVersion: karpenter.sh/v1alpha5
kind: Provisioner
metadata:
  name: general
spec:
  providerRef:
    name: nodes
  kubeletConfiguration:
    kubeReserved: {cpu: 100m, memory: 256Mi}
  limits:
    resources: {cpu: 200, memory: 800Gi}
