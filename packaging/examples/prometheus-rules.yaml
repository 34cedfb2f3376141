# Alert rules for ngnd's metrics, which ngn-alerts(7) describes.
# Name this file under rule_files in prometheus.yml, and call the scrape job "ngnd".
groups:
  - name: ngnd
    rules:
      - alert: NgnDown
        # A stopped scheduler cannot be scraped; `ngn metrics` reports it as ngn_up 0.
        expr: up{job="ngnd"} == 0 or ngn_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ngnd is not scheduling on {{ $labels.instance }}"

      - alert: NgnInTrouble
        expr: ngn_troubles > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "ngnd is in trouble on {{ $labels.instance }}; see ngn status"

      - alert: NgnDefinitionRejected
        expr: ngn_definitions_rejected + ngn_sources_failing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Definitions do not load on {{ $labels.instance }}; see ngn status"

      - alert: NgnTaskFailing
        expr: ngn_task_consecutive_failures > 0 and ngn_task_enabled == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} has failed {{ $value }} times in a row on {{ $labels.instance }}"

      - alert: NgnTaskStale
        # For daily tasks: name yours. A new one is given a day too.
        expr: |
          time() - ngn_task_last_success_timestamp_seconds{task=~"backup.*"} > 26 * 3600
          and time() - ngn_task_created_timestamp_seconds > 26 * 3600
          and ngn_task_enabled == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.task }} has not succeeded for 26 hours on {{ $labels.instance }}"

      - alert: NgnTaskStillPaused
        expr: ngn_task_paused == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.task }} has been paused for a day on {{ $labels.instance }}"

      - alert: NgnStartsLate
        expr: ngn_start_delay_median_seconds > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs start {{ $value | humanizeDuration }} late on {{ $labels.instance }}"
