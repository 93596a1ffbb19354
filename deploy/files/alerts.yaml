groups:
  - name: machinist
    rules:
      - alert: MachinistNoLeader
        expr: max by (namespace, job) (machinist_leader) == 0 or absent(machinist_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No manager is acting, so no machine is created or removed.
          description: Read the logs of machinist's pods.
      - alert: MachinistRolloutStuck
        expr: |
          max by (api, namespace, deployment) (
            machinist_rollout_deadline_exceeded == 1
            or machinist_rollout_in_progress == 1 and time() - machinist_rollout_progress_timestamp_seconds > 3600
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} missed its deadline, or made no progress for an hour."
          description: Its Progressing condition says what it waits for.
      - alert: MachinistDrainBlocked
        expr: max by (api, namespace, machine) (machinist_drain_blocked) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The drain of {{ $labels.namespace }}/{{ $labels.machine }} is blocked."
          description: Its DrainBlocked condition names what it waits for, and the way out.
      - alert: MachinistDrainAboutToBeForced
        expr: |
          max by (api, namespace, machine) (
            machinist_drain_blocked == 1 and machinist_drain_force_timestamp_seconds - time() < 900
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The pods on {{ $labels.namespace }}/{{ $labels.machine }} will be deleted by force within 15 minutes."
          description: Unblock the drain, or raise that Machine's drainTimeout and maxEvictRetries.
      - alert: MachinistCloudRefusing
        expr: |
          sum by (namespace, driver, result) (rate(machinist_driver_calls_total{result=~"not_authorised|exhausted"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cloud behind the driver {{ $labels.driver }} keeps answering {{ $labels.result }}."
          description: The deployments' status.failedMachines has the cloud's own message.
      - alert: MachinistSweepRefused
        expr: max(machinist_orphans{state="refused"}) > 0
        labels: {severity: warning}
        annotations:
          summary: More VMs have no Machine than the sweep may delete.
          description: The SweepRefused event on a MachineClass says how to allow it. First make sure that no Machine was lost.
      - alert: MachinistMachinesHeld
        expr: max by (api, namespace, reason) (machinist_machines_held) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Machines in {{ $labels.namespace }} are held: {{ $labels.reason }}."
          description: Their Held condition says what to mend.
