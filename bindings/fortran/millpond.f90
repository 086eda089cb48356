! Millpond for Fortran 2018. Compile this file alone: it includes the others, which lie beside it.
! For MPI, compile millpond_mpi.f90 after it.

include 'constants.inc'
include 'library.inc'
include 'arguments.inc'
include 'handles.inc'
include 'blocks.inc'
include 'stores.inc'
include 'checkpoints.inc'
include 'writers.inc'
include 'steps.inc'
include 'attributes.inc'
include 'transactions.inc'
include 'services.inc'
include 'transfers.inc'
include 'elements.inc'
include 'logicals.inc'
include 'keys.inc'
include 'tables.inc'
include 'indexes.inc'
include 'records.inc'
include 'key_types.inc'
include 'values.inc'
include 'files.inc'
include 'value_types.inc'

module millpond
    use millpond_m_constants
    use millpond_m_arguments, only: millpond_text, millpond_last_error, millpond_last_error_step, &
                                    millpond_fail
    use millpond_m_handles, only: millpond_store, millpond_stream, millpond_writer, millpond_step, &
                                  millpond_follower, millpond_transaction, millpond_service, &
                                  millpond_table, millpond_record, millpond_scan, millpond_stats, &
                                  millpond_file
    use millpond_m_stores
    use millpond_m_checkpoints, only: millpond_unprotect, millpond_checkpoint, millpond_checkpoint_wait, &
                                      millpond_put_protected, millpond_resume, millpond_resume_count, &
                                      millpond_resume_step
    use millpond_m_writers
    use millpond_m_steps
    use millpond_m_attributes
    use millpond_m_transactions
    use millpond_m_services
    use millpond_m_bool
    use millpond_m_int8
    use millpond_m_int16
    use millpond_m_int32
    use millpond_m_int64
    use millpond_m_real32
    use millpond_m_real64
    use millpond_m_complex32
    use millpond_m_complex64
    use millpond_m_logicals
    use millpond_m_keys, only: millpond_key, millpond_index_key, operator(//)
    use millpond_m_tables
    use millpond_m_indexes
    use millpond_m_records, only: millpond_scan_next, millpond_scan_close, millpond_record_key, &
                                  millpond_record_index_key, millpond_record_size, millpond_record_close, &
                                  millpond_table_stats, millpond_stats_range, millpond_stats_close
    use millpond_m_files, only: millpond_file_open, millpond_transaction_file, millpond_file_truncate, &
                                millpond_file_size, millpond_file_sync, millpond_file_close, &
                                millpond_file_abandon, millpond_file_info, millpond_files, &
                                millpond_rename_file, millpond_remove_file
    use millpond_m_int8_keys
    use millpond_m_int32_keys
    use millpond_m_int64_keys
    use millpond_m_real32_keys
    use millpond_m_real64_keys
    use millpond_m_bool_values
    use millpond_m_logical_values
    use millpond_m_int8_values
    use millpond_m_int16_values
    use millpond_m_int32_values
    use millpond_m_int64_values
    use millpond_m_real32_values
    use millpond_m_real64_values
    use millpond_m_complex32_values
    use millpond_m_complex64_values
    use millpond_m_character_values
    implicit none
end module
