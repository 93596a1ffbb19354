## template: jinja
#cloud-config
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
runcmd:
  - [systemctl, enable, --now, k3s-agent]
