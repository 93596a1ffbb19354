## template: jinja
#cloud-config
# As kubeadm.yaml, with a Provisioner's kubelet settings, labels and taints. Fill in the endpoint and the hash below.
write_files:
  - path: /etc/kubeadm-patches/kubeletconfiguration+merge.json
    content: |
      <<KUBELET_CONFIG>>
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
      patches:
        directory: /etc/kubeadm-patches
      nodeRegistration:
        name: "<<MACHINE_NAME>>"
        criSocket: "unix:///run/<<CONTAINER_RUNTIME>>/<<CONTAINER_RUNTIME>>.sock"
        kubeletExtraArgs:
          # Take this one out if no cloud-controller-manager runs.
          - {name: cloud-provider, value: external}
          - {name: provider-id, value: "openstack:///{{ v1.instance_id }}"}
          - {name: node-labels, value: "<<NODE_LABELS>>"}
          - {name: register-with-taints, value: "<<NODE_TAINTS>>"}
runcmd:
  - [kubeadm, join, --config, /etc/kubeadm-join.yaml]
