## template: jinja
#cloud-config
# For an image with cloud-init, a container runtime, kubelet and kubeadm. Fill in the endpoint and the hash below.
write_files:
  - path: /etc/kubeadm-join.yaml
    permissions: "0600"
    content: |
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: JoinConfiguration
      discovery:
        bootstrapToken:
          apiServerEndpoint: "API_ENDPOINT"
          token: "<<BOOTSTRAP_TOKEN>>"
          caCertHashes: ["sha256:CA_HASH"]
      nodeRegistration:
        # The host's name may have a domain added, or be cut short.
        name: "<<MACHINE_NAME>>"
        kubeletExtraArgs:
          # Take this one out if no cloud-controller-manager runs.
          - {name: cloud-provider, value: external}
          - {name: provider-id, value: "openstack:///{{ v1.instance_id }}"}
runcmd:
  - [kubeadm, join, --config, /etc/kubeadm-join.yaml]
