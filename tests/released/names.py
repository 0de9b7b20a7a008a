"""The names that were released. Operators depend on them, so add to these lists and never take away."""


def words(text):
    return set(text.split())


FLAGS = {
    "": {"-h", "--help", "--version"},
    "serve": {"-h", "--help"},
    "check": {"-h", "--help", "--request", "--json"},
    "doctor": {"-h", "--help", "--model", "--json"},
    "plugin": {"-h", "--help"},
    "release": {"-h", "--help", "--admin"},
    "config": {"-h", "--help"},
}
CHECK_KEYS = words("""
    outcome reason dialect events finish_reasons input_tokens output_tokens findings findings.name
    findings.event findings.offset findings.message
""")
# Each follows TAILRACE_.
SETTINGS = words("""
    ADMIN_LISTEN ADMIN_TOKEN BODY_BUDGET BODY_TIMEOUT CLIENT_HEADER CLIENT_STALL_TIMEOUT CONTENT_TYPE
    DRAIN_DELAY DRAIN_TIMEOUT GPUS GRPC_LISTEN HEALTH_PATH HEARTBEAT HOLD_TIMEOUT IDLE_TIMEOUT
    IGNORE_FINDINGS LISTEN LOG_FORMAT LOG_LEVEL MAX_BODY MAX_INFLIGHT MAX_QUEUE MODEL PREFILL_ALLOW
    PREFILL_ON_FAILURE PREFILL_TIMEOUT QUEUE_TIMEOUT READY_COMMAND ROUTES START_ATTEMPTS START_TIMEOUT
    STOP_TIMEOUT STRICT WORKER_API_KEY WORKER_COMMAND WORKER_RESTART_COMMAND WORKER_STALL_TIMEOUT
    WORKER_URL
    RECOVER RECOVER_TIMEOUT RECOVER_URL WORKER_PLUGIN
    ANSWER_PROBE QUARANTINE
""")
STATUS_KEYS = words("""
    ready draining drain_phase worker gpus live callers requests recent_failures explanations totals
    worker.state worker.at worker.reason worker.evidence worker.attached worker.pid worker.hung
    worker.restarts worker.history worker.history.state worker.history.at worker.history.reason
    worker.history.evidence gpus.index gpus.uuid gpus.name gpus.lost gpus.memory_used_bytes
    gpus.memory_total_bytes gpus.utilization_ratio gpus.temperature_celsius gpus.power_watts
    gpus.ecc_corrected gpus.ecc_uncorrected gpus.xids gpus.pids callers.client callers.live
    requests.request_id requests.client requests.protocol requests.path requests.model requests.age_s
    requests.waiting_for requests.bytes_out recent_failures.at recent_failures.message
    explanations.finish_missing.meaning explanations.finish_missing.cause explanations.finish_missing.fix
    totals.at totals.outcomes totals.first_tokens totals.first_token_s
    recovery recovery.on recovery.by recovery.message
    quarantine answer_probe answer_probe.state answer_probe.message
""")
REQUEST_FIELDS = words("""
    request_id protocol method path user_agent peer client model stream trace_id status outcome reason
    findings error_type error_code finish_reasons events bytes_in bytes_out input_tokens output_tokens
    queue_s prefill prefill_target prefill_s ttft_s max_gap_s client_stall_s duration_s
    recovery recovery_by recovery_via recovery_reason recovery_s
    quarantined_as
""")
USUAL_EVENTS = words("""
    listening request worker_output worker_state
""")
FAILED_START_EVENTS = words("""
    start_failed cannot_start
""")
RARE_EVENTS = words("""
    canary_refused gpu_silent internal_error traces_off plugin_not_written recovery_ready
    worker_crashed request_quarantined request_released answer_probe_off wrong_answers_persist
""")
# Each follows tailrace_.
COUNTERS = words("""
    requests_total{route,model,outcome,reason} findings_total{finding} finish_reasons_total{reason}
    input_tokens_total output_tokens_total events_total worker_restarts_total{reason}
    gpu_ecc_errors_total{gpu,uuid,kind} gpu_xid_errors_total{gpu,uuid,xid} prefill_handoffs_total
    prefill_failures_total prefill_fallbacks_total log_dropped_total
    quarantined_total answer_probes_total{result}
""")
GAUGES = words("""
    requests_inflight requests_queued requests_awaiting_first_token worker_state{state} worker_hung
    body_bytes tasks gpu_lost{gpu,uuid} gpu_memory_used_bytes{gpu,uuid} gpu_memory_total_bytes{gpu,uuid}
    gpu_utilization_ratio{gpu,uuid} gpu_temperature_celsius{gpu,uuid} gpu_power_watts{gpu,uuid}
    quarantine_size worker_answers_wrongly
""")
HISTOGRAMS = words("""
    time_to_first_token_seconds inter_event_seconds time_per_output_token_seconds request_duration_seconds
    client_stall_seconds queue_seconds prefill_seconds loop_lag_seconds
""")
FINDINGS = words("""
    bad_event burst_delivery choice_index choice_missing compressed_stream data_after_end
    data_prefix_missing done_missing echo_missing empty_data empty_output engine_abort event_order
    event_too_large final_mismatch finish_duplicate finish_missing finish_unknown http10_hop id_changed
    inband_error logprobs_missing long_silence observer_failed role_missing stop_leaked
    stream_mode_mismatch tool_args_invalid tool_finish_mismatch tool_header_missing tool_index_reused
    tool_markup_leaked usage_inconsistent usage_missing
    json_invalid output_loop reasoning_leaked reasoning_only text_garbled tool_choice_ignored tool_unknown
    vector_invalid
    field_missing proxy_error_page schema_mismatch template_token_leaked tool_id_duplicate
""")
UNIT_FILES = words("""
    attached/50-tailrace.rules attached/tailrace-attached@.service attached/vllm.service
    attached/vllm.sysusers tailrace.env tailrace.service tailrace.socket tailrace.sysusers
    tailrace@.service
""")
ASKED_IMPORTS = words("""
    Asked DIALECT_BY_ROUTE Dialect ECHO_CHARACTERS read_request
""")
