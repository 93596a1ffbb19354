# Describes the cloud. It must be named like the namespace that the other objects are in.
apiVersion: extensions.gardener.cloud/v1alpha1
kind: Cluster
metadata:
  name: machinist
spec:
  cloudProfile:
    spec:
      providerConfig:
        apiVersion: openstack.provider.extensions.gardener.cloud/v1alpha1
        kind: CloudProfileConfig
        # For a Secret without authURL.
        keystoneURL: https://keystone.example.com/v3
        dnsServers: [9.9.9.9]
        requestTimeout: 60s
        machineImages:
          - name: node
            versions:
              # `image` is a name from `openstack image list`.
              - {version: "1.0.0", image: node-image}
  shoot:
    spec:
      networking:
        # Pods may send from these addresses.
        pods: 10.244.0.0/16
