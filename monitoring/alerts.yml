# Alert rules for zklb. `promtool test rules alerts_test.yml` tests them.
#
# The fleet's series are taken by `max`, so that a second dashboard on the same ensemble doubles nothing.
groups:
  - name: zklb-fleet
    rules:
      - alert: ZklbDashboardDown
        expr: absent(zklb_fleet_zookeeper_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No zklb dashboard is scraped, so no alert on a whole service can fire.

      - alert: ZklbZooKeeperDown
        expr: max(zklb_fleet_zookeeper_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: ZooKeeper does not answer. Sessions go on, but no server can join, and leaders and lock holders stop.

      - alert: ZklbServiceUnreadable
        expr: max by (service) (zklb_fleet_unreadable) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The dashboard may not read all of {{ $labels.service }}. Its page says why.

      # A service that was retired keeps its folder, so only one that is wanted, or lately ran, counts.
      - alert: ZklbNoServer
        expr: |
          max by (service) (zklb_fleet_servers{state="up"}) == 0
          and on (service) (zklb_fleet_listeners > 0 or max_over_time(zklb_fleet_servers{state="up"}[1h]) > 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.service }} is up.

      - alert: ZklbServerLost
        expr: max by (service) (zklb_fleet_lost_servers) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has lost {{ $value }} of its servers without a drain. The dashboard names them."

      # A program that is down under a drain is being restarted on purpose, and gets half an hour.
      - alert: ZklbProgramDown
        expr: |
          max by (service, server, cause) (zklb_fleet_server_down_since_seconds) < time() - 60
          unless on (service, server) (
            zklb_fleet_server_down_since_seconds > time() - 1800 and on (service, server) zklb_fleet_server_draining == 1
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.service }} is down since {{ $value | humanizeTimestamp }}: {{ $labels.cause }}."

      - alert: ZklbPrimaryDisputed
        expr: max by (service) (zklb_fleet_primary_disputed) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The primary of {{ $labels.service }} is disputed, so no server gets writes. "zklb status" names the claimants.

      - alert: ZklbNoPrimary
        expr: max by (service) (zklb_fleet_primaries) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} has only replicas, so its writes fail."

      - alert: ZklbNoStandby
        expr: max by (service) (zklb_fleet_standbys) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The leader of {{ $labels.service }} has no standby.

      # A server with no cap counts as infinite, and the sessions of one that drains or is down need room elsewhere.
      - alert: ZklbNearlyFull
        expr: |
          sum by (service) (max by (service, server) (zklb_fleet_server_sessions))
          / sum by (service) (max by (service, server) (
              (zklb_fleet_server_max_sessions or zklb_fleet_server_weight * Inf) and zklb_fleet_server_draining == 0
              unless zklb_fleet_server_down == 1
          )) > 0.9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} holds {{ $value | humanizePercentage }} of what its caps allow."

      - alert: ZklbUneven
        expr: |
          max by (service) (zklb_fleet_imbalance_ratio) > 0.25
          and avg by (service) (zklb_fleet_server_fair_sessions) >= 20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A server of {{ $labels.service }} is {{ $value | humanizePercentage }} off its share of the sessions.

      - alert: ZklbDrainStuck
        expr: max by (service, server) (zklb_fleet_server_sessions and zklb_fleet_server_draining == 1) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.service }} has drained for an hour, and still holds {{ $value }} sessions."

  - name: zklb-processes
    rules:
      # A process that has stopped stays a target for 10 minutes, which this outlasts.
      - alert: ZklbAdminPortDown
        expr: up{job="zklb"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is listed in ZooKeeper, but cannot be scraped."

      - alert: ZklbCutOffFromZooKeeper
        expr: |
          max by (instance) (zklb_server_zookeeper_connected == 0 or zklb_client_zookeeper_connected == 0)
          unless on () max(zklb_fleet_zookeeper_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach ZooKeeper."

      - alert: ZklbConnectionsUnplaced
        expr: sum by (service) (rate(zklb_client_streams_total{outcome="unplaced"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Listeners of {{ $labels.service }} close connections for want of a server.

      - alert: ZklbRequestsFailing
        expr: |
          sum by (service) (rate(zklb_client_request_failures_total[5m]))
          / (
            sum by (service) (rate(zklb_client_request_failures_total[5m]))
            + sum by (service) (rate(zklb_client_request_duration_seconds_count[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.service }} fail."

      - alert: ZklbBreakerOpen
        expr: count by (service, server) (zklb_client_breaker{state="closed"} == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the clients of {{ $labels.service }} keep away from {{ $labels.server }}."

      - alert: ZklbAccessLogDropping
        expr: sum by (instance) (rate(zklb_access_log_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its access log. Its disk is full or slow."
