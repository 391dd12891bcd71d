# Prometheus alert rules. For the Prometheus operator, put `groups` under the `spec` of a PrometheusRule.
# A destination with `required: false` fires only the two EtcdSnapshotOptionalStore rules, which are less severe.
# Clusters are told apart by a target label or external label named `cluster`, if there is one, and by the
# cluster_name of coordinator_cluster_info. The journal's rules also work for a release without that metric.
groups:
  - name: etcd-snapshot-coordinator
    rules:
      - alert: EtcdSnapshotCoordinatorDown
        expr: |
          absent(coordinator_next_run_timestamp_seconds)
          or (up == 0 and on (cluster, job, instance) last_over_time(coordinator_next_run_timestamp_seconds[30d]))
        for: 15m
        labels: {severity: critical}
        annotations:
          cluster_name: >-
            {{ with printf "last_over_time(coordinator_cluster_info{cluster=%q,job=%q,instance=%q}[1d])"
            $labels.cluster $labels.job $labels.instance | query }}{{ . | first | label "cluster_name" }}{{ end }}
          summary: A snapshot coordinator does not answer, so backups may have stopped.
          remedy: Read its log. 'coordinator check' tries each of its settings.

      - alert: EtcdSnapshotClusterGone  # While one cluster still reports, absent() above stays silent.
        expr: |
          max by (cluster, job, cluster_name) (
            last_over_time(coordinator_cluster_info[1d]) unless on (cluster, job, instance) up
          )
          unless on (cluster, job, cluster_name) (
            coordinator_cluster_info
            or last_over_time(coordinator_cluster_info[1d]) and on (cluster, job, instance) up
          )
        for: 15m
        labels: {severity: critical}
        annotations:
          cluster_name: "{{ $labels.cluster_name }}"
          summary: "Prometheus no longer has any coordinator of {{ $labels.cluster_name }} as a target."
          remedy: Run 'coordinator status --fleet', which tells whether that cluster still saves.

      - alert: EtcdSnapshotMissed
        expr: |
          coordinator_last_success_timestamp_seconds > 0
          < on (cluster, job, instance) group_left () coordinator_last_tick_timestamp_seconds
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          cluster_name: &cluster_name >-
            {{ with printf "coordinator_cluster_info{cluster=%q,job=%q,instance=%q}"
            $labels.cluster $labels.job $labels.instance | query }}{{ . | first | label "cluster_name" }}{{ end }}
          summary: "{{ $labels.node }} has no good {{ $labels.store }} copy since the schedule's last tick."
          remedy: The status page gives the cause. After fixing it, run 'coordinator save'.

      - alert: EtcdSnapshotNone
        expr: |
          coordinator_last_success_timestamp_seconds == 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 13h  # A new installation waits up to 12 hours for its first tick.
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "{{ $labels.node }} has no good {{ $labels.store }} copy at all."
          remedy: Run 'coordinator check', then 'coordinator save'.

      - alert: EtcdSnapshotStale
        expr: |
          time() - (coordinator_last_success_timestamp_seconds > 0) > 26 * 3600
          and on (cluster, job, instance) coordinator_last_tick_timestamp_seconds == 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "The schedule is off, and nothing has saved {{ $labels.node }} to {{ $labels.store }} for a day."
          remedy: Check whatever triggers the saves.

      - alert: EtcdSnapshotFailed
        expr: |
          increase(coordinator_snapshot_failures_total[1h]) > 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "A {{ $labels.store }} copy of {{ $labels.node }} could not be made."
          remedy: The status page and the failure record give the cause.

      - alert: EtcdSnapshotUploadsWaiting
        expr: |
          (coordinator_store_pending_uploads > 0 unless on (cluster, job, instance, store) coordinator_store_required == 0)
          or (coordinator_pending_uploads > 0 unless on (cluster, job, instance) coordinator_store_pending_uploads > 0)
        for: 1h
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: 'Snapshots wait to be sent to {{ or $labels.store "a remote store" }}.'
          remedy: Run 'coordinator check'. They are sent by themselves once the store accepts them.

      - alert: EtcdSnapshotDamaged
        expr: |
          (coordinator_damaged_copies > 0 or increase(coordinator_drills_total{result="damaged"}[1h]) > 0)
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "A drill found a damaged copy in the {{ $labels.store }} store."
          remedy: Find it with 'coordinator ls -o wide', check that store, save again and delete the copy.

      - alert: EtcdSnapshotDrillInconclusive
        expr: |
          increase(coordinator_drills_total{result="inconclusive"}[1d]) > 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "A drill could not read or start a copy in the {{ $labels.store }} store."
          remedy: The status page gives the cause. Check identity-file and etcd-s3-storage-class.

      - alert: EtcdSnapshotDrillNotBooted
        expr: coordinator_drill_not_booted == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The last drill could not boot a copy in etcd (cause: {{ $labels.cause }})."
          remedy: Run 'coordinator status', which says which etcd to install, or how much disk or memory it needs.

      - alert: EtcdSnapshotUnproven
        expr: |
          max by (cluster, job, instance) (coordinator_last_success_timestamp_seconds) > 0
          unless on (cluster, job, instance) (time() - coordinator_last_good_drill_timestamp_seconds{depth!="checksum"} < 26 * 3600)
        for: 2d
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: No drill has opened a snapshot for days.
          remedy: Run 'coordinator verify latest', and check drill-schedule-cron and, with etcd, etcd-binary.

      - alert: EtcdSnapshotPruningFails
        expr: |
          (increase(coordinator_delete_failures_total[1d]) > 0 unless on (cluster, job, instance, store) coordinator_store_required == 0)
          or increase(coordinator_prune_errors_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: Old snapshots are not being removed, so a store will fill up.
          remedy: Run 'coordinator check', which names a missing permission.

      - alert: EtcdSnapshotRetentionWarning
        expr: coordinator_retention_warnings > 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: Retention sees a wrong clock, a clone, an emptied cluster or a doubled instance.
          remedy: Run 'coordinator prune --scheduled --dry-run', which says which.

      - alert: EtcdSnapshotCatalogBehind
        expr: coordinator_catalog_queue_depth > 0 or increase(coordinator_reconcile_errors_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: The ETCDSnapshotFile records or the Events cannot be kept up to date. Saving goes on.
          remedy: Run 'coordinator check', which names a missing permission.

      - alert: EtcdJournalBehind
        expr: coordinator_journal_lag_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: The journal lags, so a disaster now would cost more than its interval.
          remedy: Run 'coordinator check'. The log says whether etcd or the store is the cause.

      - alert: EtcdJournalNotRestorable
        expr: |
          (
            (coordinator_journal_enabled == 1)
              * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
            or (coordinator_journal_enabled == 1) unless on (cluster, job, instance) coordinator_cluster_info
          )
          unless on (cluster, job, cluster_name) (
            (coordinator_journal_windows > 0)
              * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
            or (coordinator_journal_windows > 0) unless on (cluster, job, instance) coordinator_cluster_info
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: The journal is on, but no point in it can be restored.
          remedy: It needs a good snapshot in its store. Run 'coordinator check', then 'coordinator save'.

      - alert: EtcdJournalDrillFailed
        expr: increase(coordinator_journal_drills_total{result!="good"}[1d]) > 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: A drill could not restore the journal, or got another result than the live member has.
          remedy: The status page gives the cause. Run 'coordinator save', which gives it a new start.

      - alert: EtcdClusterLooksEmptied
        expr: coordinator_cluster_looks_emptied == 1
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: The cluster no longer holds the data of the earlier snapshots, which are kept.
          remedy: Run 'coordinator status', which names the last round from before.

      - alert: EtcdMemberDisagrees
        expr: coordinator_etcd_member_disagrees == 1
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "The etcd member on {{ $labels.node }} holds other data than its peers, so its copies are suspect."
          remedy: Run 'coordinator status', which says how to replace the member.

      - alert: EtcdAlarmRaised
        expr: coordinator_etcd_alarm == 1
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "etcd has raised its {{ $labels.alarm }} alarm."
          remedy: Run 'coordinator status', which gives the commands for that alarm.

      - alert: EtcdMemberUnavailable
        expr: coordinator_etcd_member_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The etcd member on {{ $labels.node }} does not answer, or has no quorum."
          remedy: Bring it back. Until then it gives no good copy.

      - alert: SqliteDatabaseUnavailable
        expr: coordinator_sqlite_up == 0
        for: 5m
        labels: {severity: critical}  # No other member gives a copy meanwhile.
        annotations:
          cluster_name: *cluster_name
          summary: "The SQLite database on {{ $labels.node }} cannot be read, or is not the one that the cluster uses."
          remedy: Run 'coordinator status', which gives the cause. Until it is fixed there is no good copy.

      - alert: EtcdQuotaNearlyFull
        expr: coordinator_etcd_database_bytes / coordinator_etcd_quota_bytes >= 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The etcd database on {{ $labels.node }} has reached 80% of its quota."
          remedy: Run 'coordinator defrag', or raise quota-backend-bytes, before etcd refuses writes.

      - alert: EtcdDefragFailed
        # The second line leaves out the instances that have only followed a peer's run.
        expr: |
          coordinator_defrag_failing == 1
          and on (cluster, job, instance) coordinator_defrag_runs_total{status="failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: The last defragmentation of etcd has failed, or was refused.
          remedy: Run 'coordinator status', which gives the cause. Fix it, then run 'coordinator defrag'.

      - alert: EtcdSnapshotKeyUnproven
        expr: |
          (coordinator_store_key_unproven == 1 unless on (cluster, job, instance, store) coordinator_store_required == 0)
          or (coordinator_encryption_key_unproven == 1 unless on (cluster, job, instance) coordinator_store_key_unproven == 1)
        for: 1d
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: 'No encrypted copy in {{ or $labels.store "s3" }} has ever been opened with its key.'
          remedy: Run 'coordinator verify latest --store {{ or $labels.store "s3" }} --identity-file FILE' where the key is.

      - alert: EtcdSnapshotUploadGivenUp
        expr: increase(coordinator_given_up_uploads_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: A snapshot will never reach a remote store, because its local copy is gone or damaged.
          remedy: Run 'coordinator status' for the cause, then 'coordinator save'.

      - alert: EtcdSnapshotJobFailing
        expr: |
          coordinator_background_job_failing == 1
          unless on (cluster, job, instance, name) (
            label_replace(coordinator_background_job_failing, "store", "$1", "name",
              "(?:late-work|kit|ledger|measure|sweep|cache|retention|journal-base|journal-tidy|journal|drills)-(.+)")
            and on (cluster, job, instance, store) coordinator_store_required == 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The background job {{ $labels.name }} keeps failing."
          remedy: Run 'coordinator status', and read the service's log.

      - alert: EtcdSnapshotStoreUnreachable
        expr: |
          coordinator_store_up == 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The {{ $labels.store }} store cannot be listed, so a restore from it may fail."
          remedy: Run 'coordinator check', which gives the cause under the store's name.

      - alert: EtcdSnapshotStoreProtectionLost
        expr: |
          (
            coordinator_store_versioned < max_over_time(coordinator_store_versioned[1d])
            or coordinator_store_locked < max_over_time(coordinator_store_locked[1d])
          )
          and on (cluster, job, instance, store) coordinator_store_up == 1
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The {{ $labels.store }} store no longer shows the versioning or the lock that it had."
          remedy: Run 'coordinator check', and find out who changed the bucket or lock-for.

      - alert: EtcdSnapshotCopiesHidden
        expr: |
          coordinator_store_hidden_copies > 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        labels: {severity: critical}
        annotations:
          cluster_name: *cluster_name
          summary: "Somebody overwrote or deleted copies in the {{ $labels.store }} store, and their old versions may expire."
          remedy: Run 'coordinator status', which gives the --as-of command. Find out who did it, and revoke that key.

      - alert: EtcdRecoveryKitProblem
        expr: |
          coordinator_store_kit_problems > 0
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The recovery kit in the {{ $labels.store }} store is absent, outdated, incomplete or damaged, or its key is unproven."
          remedy: Run 'coordinator status', which says what is missing.

      - alert: EtcdJournalDestinationFailing  # The other journal rules cover local and s3.
        expr: |
          (
            (
              (
                (coordinator_journal_store_windows{store!~"local|s3"} == 0)
                  * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
                or (coordinator_journal_store_windows{store!~"local|s3"} == 0) unless on (cluster, job, instance) coordinator_cluster_info
              )
              unless on (cluster, job, cluster_name, store) (
                (coordinator_journal_store_windows > 0)
                  * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
                or (coordinator_journal_store_windows > 0) unless on (cluster, job, instance) coordinator_cluster_info
              )
            )
            or ignoring (cluster_name) coordinator_journal_store_lag_seconds{store!~"local|s3"} > 120
            or increase(coordinator_journal_store_drills_total{store!~"local|s3",result!="good"}[1d]) > 0
          )
          unless on (cluster, job, instance, store) coordinator_store_required == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The journal in {{ $labels.store }} is empty, lags, or failed a drill."
          remedy: Run 'coordinator status', which says which.

      - alert: EtcdSnapshotOptionalStoreAtRisk
        expr: |
          coordinator_store_required == 0
          and on (cluster, job, instance, store) (
            (
              coordinator_last_success_timestamp_seconds > 0
              < on (cluster, job, instance) group_left () coordinator_last_tick_timestamp_seconds
            )
            or (
              time() - (coordinator_last_success_timestamp_seconds > 0) > 26 * 3600
              and on (cluster, job, instance) coordinator_last_tick_timestamp_seconds == 0
            )
            or (coordinator_last_success_timestamp_seconds == 0 and coordinator_last_success_timestamp_seconds offset 13h == 0)
            or coordinator_damaged_copies > 0
            or coordinator_store_hidden_copies > 0
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          cluster_name: *cluster_name
          summary: "The optional store {{ $labels.store }} lacks a good, current copy, or holds a damaged one."
          remedy: Run 'coordinator status', which gives the cause in a note.

      - alert: EtcdSnapshotOptionalStoreFailing
        expr: |
          coordinator_store_required == 0
          and on (cluster, job, instance, store) (
            coordinator_store_up == 0
            or increase(coordinator_snapshot_failures_total[1h]) > 0
            or increase(coordinator_delete_failures_total[1d]) > 0
            or increase(coordinator_drills_total{result!="good"}[1d]) > 0
            or coordinator_store_pending_uploads > 0
            or coordinator_store_key_unproven == 1
            or coordinator_store_kit_problems > 0
            or coordinator_store_versioned < max_over_time(coordinator_store_versioned[1d])
            or coordinator_store_locked < max_over_time(coordinator_store_locked[1d])
            or (
              (
                (coordinator_journal_store_windows == 0)
                  * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
                or (coordinator_journal_store_windows == 0) unless on (cluster, job, instance) coordinator_cluster_info
              )
              unless on (cluster, job, cluster_name, store) (
                (coordinator_journal_store_windows > 0)
                  * on (cluster, job, instance) group_left (cluster_name) coordinator_cluster_info
                or (coordinator_journal_store_windows > 0) unless on (cluster, job, instance) coordinator_cluster_info
              )
            )
            or coordinator_journal_store_lag_seconds > 120
            or increase(coordinator_journal_store_drills_total{result!="good"}[1d]) > 0
          )
        for: 30m
        labels: {severity: info}
        annotations:
          cluster_name: *cluster_name
          summary: "Something fails in the optional store {{ $labels.store }}."
          remedy: Run 'coordinator status' and 'coordinator check'.
