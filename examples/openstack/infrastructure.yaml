apiVersion: extensions.gardener.cloud/v1alpha1
kind: Infrastructure
metadata:
  name: nodes
  annotations:
    # Lets a control plane outside the nodes' security group reach the kubelets and the pod network (here VXLAN).
    machinist/security-group-rules: |
      - {from: 192.0.2.0/24, protocol: tcp, ports: 10250}
      - {from: 192.0.2.0/24, protocol: udp, ports: 8472}
spec:
  type: openstack
  region: RegionOne
  secretRef: {name: cloudprovider}
  # For SSH, add the output of `base64 -w0 ~/.ssh/id_ed25519.pub`, and a rule for port 22.
  # sshPublicKey:
  providerConfig:
    apiVersion: openstack.provider.extensions.gardener.cloud/v1alpha1
    kind: InfrastructureConfig
    # From `openstack network list --external`.
    floatingPoolName: public
    networks:
      workers: 10.250.0.0/19
