# Writes the Secret cloud-provider-config, for the cloud-controller-manager.
apiVersion: extensions.gardener.cloud/v1alpha1
kind: ControlPlane
metadata:
  name: cloud-provider
spec:
  type: openstack
  region: RegionOne
  secretRef: {name: cloudprovider}
  providerConfig:
    apiVersion: openstack.provider.extensions.gardener.cloud/v1alpha1
    kind: ControlPlaneConfig
    loadBalancerProvider: amphora
