# Alerts for daemons that are scraped as job="kvtier". A full tier is no alert: a cache fills up.
groups:
  - name: kvtier-daemon
    rules:
      - alert: KvtierDown
        expr: up{job="kvtier"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: kvtier on {{ $labels.instance }} can't be scraped.
          description: If the daemon is down, its workers rebuild every context. If it runs, check the scrape's token and TLS.
      - alert: KvtierRestarting
        expr: changes(process_start_time_seconds{job="kvtier"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: kvtier on {{ $labels.instance }} has restarted {{ $value }} times in half an hour.
          description: Read its log. If it was killed without a word, raise its memory limit.
      - alert: KvtierLoopSaturated
        expr: rate(kvtier_loop_cpu_seconds_total[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The thread that serves calls on {{ $labels.instance }} is {{ $value | humanizePercentage }} busy.
          description: More cores do not help. Raise chunk_tokens, or spread the workers over more daemons.

  - name: kvtier-histories
    rules:
      - alert: KvtierSavesFailing
        expr: |
          sum without (code) (rate(kvtier_calls_total{method="Cache/Save", code=~"UNAVAILABLE|DATA_LOSS|UNKNOWN"}[5m]))
            / sum without (code) (rate(kvtier_calls_total{method="Cache/Save"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of saves fail on {{ $labels.instance }}."
          description: Check the free space under data_dir, and run `kvtier-admin verify`.
      - alert: KvtierHistoryNearlyFull
        expr: kvtier_history_level > 0.9 or kvtier_history_used_bytes / kvtier_history_capacity_bytes > 0.9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Histories on {{ $labels.instance }} fill {{ $value | humanizePercentage }} of their room.
          description: At the limit, saves of histories are refused. `kvtier-admin status` says what to change.
      - alert: KvtierHistoryFillingUp
        # The daemon's own forecast begins anew at a restart, which predict_linear does not.
        expr: |
          kvtier_history_level > 0.8 <= 0.9
            or kvtier_history_full_in_seconds < 14 * 86400
            or (
              predict_linear(kvtier_history_used_bytes[1d], 3 * 86400) > kvtier_history_capacity_bytes
                and kvtier_history_used_bytes / kvtier_history_capacity_bytes > 0.5
            )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Histories on {{ $labels.instance }} are near their limit, or will reach it within two weeks.
          description: Free space under data_dir, raise history_size, or set history_ttl. `kvtier-admin status` says more.
      - alert: KvtierS3Behind
        expr: kvtier_s3_lag_seconds > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: S3 is {{ $value | humanizeDuration }} behind {{ $labels.instance }}.
          description: The waiting histories are only on this machine's disk. `kvtier-admin status` says why.
      - alert: KvtierHistoryConflicts
        expr: increase(kvtier_history_conflicts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Two daemons wrote one session at once, and {{ $labels.instance }} lost.
          description: Its history is kept as a branch, and its log names the session. Route each session to one daemon at a time.
      - alert: KvtierDirectoryDown
        expr: kvtier_directory_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't reach the fleet's directory."
          description: Local and S3 restores go on, but none come from peers. Check Valkey.

  - name: kvtier-tiers
    rules:
      - alert: KvtierTierDegraded
        expr: kvtier_tier_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier on {{ $labels.instance }} fails, or is partly off.
          description: "`kvtier-admin status` says why."
      - alert: KvtierDiskDamaged
        expr: increase(kvtier_damaged_chunks_total{tier="disk"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Chunks on the disk of {{ $labels.instance }} fail their checksums.
          description: They were not served, but histories may share that drive. Check the one that the log names, and run `kvtier-admin verify`.
      - alert: KvtierWriteBudgetShort
        expr: rate(kvtier_over_budget_bytes_total[1h]) > rate(kvtier_written_bytes_total[1h])
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The write budget of {{ $labels.instance }} declines over half of the new KV.
          description: If misses for evicted KV are high and the drive is rated for more, raise disk_writes_per_day.
      - alert: KvtierEvictingTooSoon
        expr: |
          sum without (reason) (rate(kvtier_computed_tokens_total{reason="evicted"}[15m]))
            / sum without (source) (rate(kvtier_prompt_tokens_total[15m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, {{ $value | humanizePercentage }} of prompt tokens are computed because their KV was evicted.
          description: Raise disk_size, host_memory or kv_ttl. `kvtier-admin plan` gives sizes.
      - alert: KvtierHitsLost
        expr: |
          sum without (reason) (rate(kvtier_computed_tokens_total{reason=~"failed|outage"}[15m]))
            / sum without (source) (rate(kvtier_prompt_tokens_total[15m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, {{ $value | humanizePercentage }} of prompt tokens are computed because a load or a lookup failed.
          description: Read the engines' logs and the daemon's. If the daemon is only slow, raise the connector's lookup_timeout.
      - alert: KvtierPromptsMismatch
        expr: |
          sum without (reason) (rate(kvtier_computed_tokens_total{reason=~"diverged|other_key"}[15m]))
            / sum without (source) (rate(kvtier_prompt_tokens_total[15m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, {{ $value | humanizePercentage }} of prompt tokens are computed because they differ from their sessions' saved turns.
          description: "`kvtier-admin requests --misses` lists them, and `explain --request ID` names the token or the setting that differs."
      - alert: KvtierKvNotStored
        expr: rate(kvtier_unstored_tokens_total[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Saves on {{ $labels.instance }} keep their histories, but not all of their KV.
          description: The host tier is all leased, or too small. Look for stalled workers, or raise host_memory.
      - alert: KvtierRestoresSlow
        expr: histogram_quantile(0.99, rate(kvtier_restore_seconds_bucket{tier=~"gpu|host|disk"}[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The p99 of restores from {{ $labels.tier }} on {{ $labels.instance }} is {{ $value | humanizeDuration }}.
          description: Check the disk's load, and the fallbacks in `kvtier-admin status`.

  - name: kvtier-capacity
    rules:
      - alert: KvtierCapacityNearlyUsed
        # Not held over capacity: those are sums, in which an idle model hides a full one.
        expr: kvtier_admission_load > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Demand for a model on {{ $labels.instance }} is {{ $value | humanizePercentage }} of its capacity.
          description: Requests will queue next. `kvtier-admin gate` names the model, and the workers that it needs.
      - alert: KvtierTurningAway
        # A request that never gets its slot is not in the histogram of waits.
        expr: |
          sum without (reason) (rate(kvtier_admission_refused_total{reason=~"busy|queue_full|timeout"}[5m]))
            > 0.05 * sum without (class) (rate(kvtier_admission_queue_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, {{ $value | humanize }} requests a second find no slot.
          description: Add workers. `kvtier-admin gate` shows whether a model has lost its own.
      - alert: KvtierQueueSlow
        expr: histogram_quantile(0.99, rate(kvtier_admission_queue_seconds_bucket{class!="free"}[5m])) > 5
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The p99 wait of the {{ $labels.class }} class on {{ $labels.instance }} is {{ $value | humanizeDuration }}.
          description: Add workers.
      - alert: KvtierDegrading
        expr: kvtier_ladder_step > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is on step {{ $value }} of the degradation ladder."
          description: Users get less than they asked for. Add workers.
      - alert: KvtierGateClosed
        expr: kvtier_gate_open == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses new sessions."
          description: Add workers. If the gate was closed by hand, `kvtier-admin gate auto` gives it back to the ladder.

  # For gateways that are scraped as job="kvtier-gateway".
  - name: kvtier-gateway
    rules:
      - alert: KvtierGatewayDown
        expr: up{job="kvtier-gateway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway on {{ $labels.instance }} can't be scraped.
          description: If it runs, check that the scrape has its monitor_key.
      - alert: KvtierGatewayFailing
        expr: |
          sum without (tenant, model, route, status) (rate(kvtier_gateway_requests_total{status=~"5.."}[5m]))
            / sum without (tenant, model, route, status) (rate(kvtier_gateway_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail at the gateway on {{ $labels.instance }}."
          description: Its request log has each one's error and engine.
      - alert: KvtierGatewayEngineUnfit
        expr: kvtier_gateway_engine_up == 0 or kvtier_gateway_engine_set_up_wrong == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The engine at {{ $labels.engine }} does not answer, or has another model or secret.
          description: The gateway's log says which.
      - alert: KvtierGatewayWithoutDaemon
        expr: kvtier_gateway_daemon_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway on {{ $labels.instance }} can't use the daemon at {{ $labels.daemon }}.
          description: That node's engines get requests without tickets. If the daemon runs, check the gateway's token and TLS.
      - alert: KvtierGatewayKeysStale
        expr: kvtier_gateway_stale_keys == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway on {{ $labels.instance }} refuses its changed file.
          description: Keys that were taken out still work, and a restart would fail. Its log names the mistake.
      - alert: KvtierGatewaySaturated
        expr: rate(kvtier_gateway_cpu_seconds_total[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Process {{ $labels.process }} of the gateway on {{ $labels.instance }} is {{ $value | humanizePercentage }} busy.
          description: Raise processes. If it is number 0, which serves the largest bodies, add gateways.
      - alert: KvtierGatewayRestarting
        expr: increase(kvtier_gateway_process_restarts_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Processes of the gateway on {{ $labels.instance }} keep dying, and their streams with them.
          description: Read its log. If they were killed without a word, raise its memory limit.
