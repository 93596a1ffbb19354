## template: jinja
#cloud-config
# Untried: no node has been booted from this example.
# For an image with cloud-init and an rke2-agent service that is not enabled. Fill in the address and the hash below.
write_files:
  - path: /etc/rancher/rke2/config.yaml
    permissions: "0600"
    content: |
      server: "https://SERVER_ADDRESS:9345"
      token: "K10CA_HASH::<<BOOTSTRAP_TOKEN>>"
      node-name: "<<MACHINE_NAME>>"
      # Take this one out if no cloud-controller-manager runs.
      cloud-provider-name: external
      kubelet-arg:
        - "provider-id=openstack:///{{ v1.instance_id }}"
        - "node-labels=<<NODE_LABELS>>"
        - "register-with-taints=<<NODE_TAINTS>>"
  - path: /var/lib/rancher/rke2/agent/etc/kubelet.conf.d/50-machinist.conf
    content: |
      <<KUBELET_CONFIG>>
runcmd:
  - [systemctl, enable, --now, rke2-agent]
