## template: jinja
#cloud-config
# Untried: no node has been booted from this example.
# For an image with cloud-init and a k3s-agent service that is not enabled. Fill in the endpoint and the hash below.
write_files:
  - path: /etc/rancher/k3s/config.yaml
    permissions: "0600"
    content: |
      server: "https://API_ENDPOINT"
      token: "K10CA_HASH::<<BOOTSTRAP_TOKEN>>"
      # The host's name may have a domain added, or be cut short.
      node-name: "<<MACHINE_NAME>>"
      kubelet-arg:
        # Take this one out if no cloud-controller-manager runs.
        - cloud-provider=external
        - "provider-id=openstack:///{{ v1.instance_id }}"
        # Take these two out, and the file below, for a Worker or a MachineDeployment.
        - "node-labels=<<NODE_LABELS>>"
        - "register-with-taints=<<NODE_TAINTS>>"
  - path: /var/lib/rancher/k3s/agent/etc/kubelet.conf.d/50-machinist.conf
    content: |
      <<KUBELET_CONFIG>>
runcmd:
  - [systemctl, enable, --now, k3s-agent]
