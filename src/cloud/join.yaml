## template: jinja
#cloud-config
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
          apiServerEndpoint: "{endpoint}"
          token: "<<BOOTSTRAP_TOKEN>>"
          caCertHashes: {ca_hashes}
      patches:
        directory: /etc/kubeadm-patches
      nodeRegistration:
        name: "<<MACHINE_NAME>>"
        criSocket: "{socket}"
        kubeletExtraArgs:
          - {flags}
runcmd:
  - [kubeadm, join, --config, /etc/kubeadm-join.yaml]
