# Each alert fires for what is wrong, and stays silent for the healthy case that looks most like it.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an outage of ZooKeeper is one alert, and a process that is cut off alone is another
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_zookeeper_up', values: 1x9 0x9 stale}
      - {series: 'zklb_server_zookeeper_connected{instance="a:1",service="chat"}', values: 0x19}
      - {series: 'zklb_client_zookeeper_connected{instance="a:1",service="db"}', values: 0x19}
      - {series: 'zklb_client_zookeeper_connected{instance="b:1",service="db"}', values: 1x9 0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: ZklbZooKeeperDown}
      - eval_time: 9m
        alertname: ZklbCutOffFromZooKeeper
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "a:1 cannot reach ZooKeeper."}
      - eval_time: 19m
        alertname: ZklbZooKeeperDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: ZooKeeper does not answer. Sessions go on, but no server can join, and leaders and lock holders stop.
      - {eval_time: 19m, alertname: ZklbCutOffFromZooKeeper}
      - {eval_time: 19m, alertname: ZklbDashboardDown}
      - eval_time: 26m
        alertname: ZklbDashboardDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No zklb dashboard is scraped, so no alert on a whole service can fire."}

  - name: a service with no server alerts while it is wanted, and a retired one does not
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_servers{service="retired",state="up"}', values: 0x90}
      - {series: 'zklb_fleet_listeners{service="retired"}', values: 0x90}
      - {series: 'zklb_fleet_servers{service="wanted",state="up"}', values: 0x90}
      - {series: 'zklb_fleet_listeners{service="wanted"}', values: 2x90}
      - {series: 'zklb_fleet_servers{service="stopped",state="up"}', values: 3x4 0x85}
      - {series: 'zklb_fleet_servers{service="well",state="up"}', values: 3x90}
      - {series: 'zklb_fleet_servers{service="well",state="draining"}', values: 0x90}
    alert_rule_test:
      - eval_time: 10m
        alertname: ZklbNoServer
        exp_alerts:
          - &wanted
            exp_labels: {severity: critical, service: wanted}
            exp_annotations: {summary: No server of wanted is up.}
          - exp_labels: {severity: critical, service: stopped}
            exp_annotations: {summary: No server of stopped is up.}
      - {eval_time: 80m, alertname: ZklbNoServer, exp_alerts: [*wanted]}

  - name: servers that stay lost, a leader that stays alone and a refused read
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_lost_servers{service="chat"}', values: 2x20}
      - {series: 'zklb_fleet_lost_servers{service="restarted"}', values: 0x18 1 1}
      - {series: 'zklb_fleet_standbys{service="chat"}', values: 0x20}
      - {series: 'zklb_fleet_standbys{service="restarted"}', values: 1x18 0 0}
      - {series: 'zklb_fleet_unreadable{service="chat"}', values: 1x20}
      - {series: 'zklb_fleet_unreadable{service="restarted"}', values: 0x20}
      - {series: 'zklb_fleet_primaries{service="headless"}', values: 0x20}
      - {series: 'zklb_fleet_primaries{service="split"}', values: 2x20}
      - {series: 'zklb_fleet_primary_disputed{service="headless"}', values: 0x20}
      - {series: 'zklb_fleet_primary_disputed{service="split"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: ZklbNoPrimary
        exp_alerts:
          - exp_labels: {severity: critical, service: headless}
            exp_annotations: {summary: "headless has only replicas, so its writes fail."}
      - eval_time: 20m
        alertname: ZklbPrimaryDisputed
        exp_alerts:
          - exp_labels: {severity: critical, service: split}
            exp_annotations:
              summary: The primary of split is disputed, so no server gets writes. "zklb status" names the claimants.
      - eval_time: 20m
        alertname: ZklbServerLost
        exp_alerts:
          - exp_labels: {severity: warning, service: chat}
            exp_annotations: {summary: chat has lost 2 of its servers without a drain. The dashboard names them.}
      - eval_time: 20m
        alertname: ZklbNoStandby
        exp_alerts:
          - exp_labels: {severity: warning, service: chat}
            exp_annotations: {summary: The leader of chat has no standby.}
      - eval_time: 20m
        alertname: ZklbServiceUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, service: chat}
            exp_annotations: {summary: The dashboard may not read all of chat. Its page says why.}

  - name: the cap of a server that drains is no room, and a server with no cap is room enough
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_server_sessions{service="chat",server="a:1"}', values: 80x70}
      - {series: 'zklb_fleet_server_sessions{service="chat",server="a:1",instance="second dashboard"}', values: 80x70}
      - {series: 'zklb_fleet_server_max_sessions{service="chat",server="a:1"}', values: 100x70}
      - {series: 'zklb_fleet_server_draining{service="chat",server="a:1"}', values: 0x70}
      - {series: 'zklb_fleet_server_sessions{service="chat",server="b:1"}', values: 15x70}
      - {series: 'zklb_fleet_server_max_sessions{service="chat",server="b:1"}', values: 100x70}
      - {series: 'zklb_fleet_server_draining{service="chat",server="b:1"}', values: 1x70}
      - {series: 'zklb_fleet_server_sessions{service="db",server="c:1"}', values: 100x70}
      - {series: 'zklb_fleet_server_max_sessions{service="db",server="c:1"}', values: 100x70}
      - {series: 'zklb_fleet_server_draining{service="db",server="c:1"}', values: 0x70}
      - {series: 'zklb_fleet_server_sessions{service="db",server="d:1"}', values: 500x70}
      - {series: 'zklb_fleet_server_weight{service="db",server="d:1"}', values: 1x70}
      - {series: 'zklb_fleet_server_draining{service="db",server="d:1"}', values: 0x70}
      - {series: 'zklb_fleet_server_sessions{service="db",server="e:1"}', values: 0x70}
      - {series: 'zklb_fleet_server_draining{service="db",server="e:1"}', values: 1x70}
    alert_rule_test:
      - eval_time: 10m
        alertname: ZklbNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical, service: chat}
            exp_annotations: {summary: chat holds 95% of what its caps allow.}
      - {eval_time: 50m, alertname: ZklbDrainStuck}
      - eval_time: 70m
        alertname: ZklbDrainStuck
        exp_alerts:
          - exp_labels: {severity: warning, service: chat, server: "b:1"}
            exp_annotations: {summary: "b:1 of chat has drained for an hour, and still holds 15 sessions."}

  - name: a service is uneven only if it stays so, and has enough sessions for that to mean something
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_imbalance_ratio{service="chat"}', values: 0.5x40}
      - {series: 'zklb_fleet_server_fair_sessions{service="chat",server="a:1"}', values: 100x40}
      - {series: 'zklb_fleet_imbalance_ratio{service="quiet"}', values: 1x40}
      - {series: 'zklb_fleet_server_fair_sessions{service="quiet",server="b:1"}', values: 2x40}
      - {series: 'zklb_fleet_imbalance_ratio{service="deployed"}', values: 0x29 1x10}
      - {series: 'zklb_fleet_server_fair_sessions{service="deployed",server="c:1"}', values: 100x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: ZklbUneven
        exp_alerts:
          - exp_labels: {severity: warning, service: chat}
            exp_annotations: {summary: A server of chat is 50% off its share of the sessions.}

  - name: faults of one process, of which having stopped is none
    interval: 1m
    input_series:
      - {series: 'up{job="zklb",instance="a:1"}', values: 0x20}
      - {series: 'up{job="zklb",instance="stopped:1"}', values: 1x8 0x11}
      - {series: 'up{job="another",instance="c:1"}', values: 0x20}
      - {series: 'zklb_access_log_dropped_total{instance="b:1"}', values: 0+5x20}
      - {series: 'zklb_access_log_dropped_total{instance="c:1"}', values: 7x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: ZklbAdminPortDown
        exp_alerts:
          - exp_labels: {severity: warning, job: zklb, instance: "a:1"}
            exp_annotations: {summary: "a:1 is listed in ZooKeeper, but cannot be scraped."}
      - eval_time: 20m
        alertname: ZklbAccessLogDropping
        exp_alerts:
          - exp_labels: {severity: warning, instance: "b:1"}
            exp_annotations: {summary: "b:1 drops lines of its access log. Its disk is full or slow."}

  - name: a program that is down alerts after a minute, or after half an hour if it is drained
    interval: 1m
    input_series:
      - {series: 'zklb_fleet_server_down_since_seconds{service="db", server="a:1", cause="it refuses connections"}', values: 120x9}
      - {series: 'zklb_fleet_server_draining{service="db", server="a:1"}', values: 0x9}
      - {series: 'zklb_fleet_server_down_since_seconds{service="db", server="b:1", cause="it refuses connections"}', values: 120x39}
      - {series: 'zklb_fleet_server_draining{service="db", server="b:1"}', values: 1x39}
    alert_rule_test:
      - {eval_time: 3m, alertname: ZklbProgramDown}
      - eval_time: 4m
        alertname: ZklbProgramDown
        exp_alerts:
          - exp_labels: {severity: warning, service: db, server: "a:1", cause: it refuses connections}
            exp_annotations: {summary: "a:1 of db is down since 1970-01-01 00:02:00 +0000 UTC: it refuses connections."}
      - {eval_time: 31m, alertname: ZklbProgramDown}
      - eval_time: 33m
        alertname: ZklbProgramDown
        exp_alerts:
          - exp_labels: {severity: warning, service: db, server: "b:1", cause: it refuses connections}
            exp_annotations: {summary: "b:1 of db is down since 1970-01-01 00:02:00 +0000 UTC: it refuses connections."}

  - name: what clients suffer alerts when it lasts
    interval: 1m
    input_series:
      - {series: 'zklb_client_streams_total{service="db",outcome="unplaced"}', values: 0+3x20}
      - {series: 'zklb_client_streams_total{service="chat",outcome="unplaced"}', values: 0x18 1 1}
      - {series: 'zklb_client_streams_total{service="chat",outcome="opened"}', values: 0+60x20}
      - {series: 'zklb_client_request_failures_total{service="db",reason="timed_out"}', values: 0+60x20}
      - {series: 'zklb_client_request_duration_seconds_count{service="db"}', values: 0x20}
      - {series: 'zklb_client_request_failures_total{service="chat",reason="failed"}', values: 0+1x20}
      - {series: 'zklb_client_request_duration_seconds_count{service="chat"}', values: 0+99x20}
      - {series: 'zklb_client_breaker{service="db",server="a:1",instance="x",state="closed"}', values: 0x20}
      - {series: 'zklb_client_breaker{service="db",server="a:1",instance="y",state="closed"}', values: 0x20}
      - {series: 'zklb_client_breaker{service="db",server="b:1",instance="x",state="closed"}', values: 1x20}
      - {series: 'zklb_client_breaker{service="db",server="b:1",instance="x",state="open"}', values: 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: ZklbConnectionsUnplaced
        exp_alerts:
          - exp_labels: {severity: critical, service: db}
            exp_annotations: {summary: Listeners of db close connections for want of a server.}
      - eval_time: 20m
        alertname: ZklbRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, service: db}
            exp_annotations: {summary: 100% of the requests to db fail.}
      - eval_time: 20m
        alertname: ZklbBreakerOpen
        exp_alerts:
          - exp_labels: {severity: warning, service: db, server: "a:1"}
            exp_annotations: {summary: "2 of the clients of db keep away from a:1."}
