! The functions of millpond.h, in its order, with `c_` for `millpond_`. An absent argument is NULL.
! Results are intent(inout), since a call that fails may leave them as they were.
module millpond_m_library
    use, intrinsic :: iso_c_binding
    implicit none

    type, bind(c) :: c_bytes
        type(c_ptr) :: address = c_null_ptr
        integer(c_int64_t) :: bytes = 0
    end type

    type, bind(c) :: c_index_key
        type(c_ptr) :: index_name, layout, key
    end type

    interface
        pure type(c_ptr) function c_version() bind(c, name='millpond_version')
            import
        end function
        pure type(c_ptr) function c_last_error() bind(c, name='millpond_last_error')
            import
        end function
        integer(c_int64_t) function c_last_error_step() bind(c, name='millpond_last_error_step')
            import
        end function
        integer(c_int) function c_open(path, options, store) bind(c, name='millpond_open')
            import
            character(kind=c_char), intent(in) :: path(*), options(*)
            type(c_ptr), intent(inout) :: store
        end function
        integer(c_int) function c_open_group(path, group, rank, members, options, store) &
                bind(c, name='millpond_open_group')
            import
            character(kind=c_char), intent(in) :: path(*), group(*), options(*)
            integer(c_int64_t), value :: rank, members
            type(c_ptr), intent(inout) :: store
        end function
        integer(c_int) function c_alone(store, alone) bind(c, name='millpond_alone')
            import
            type(c_ptr), value :: store
            type(c_ptr), intent(inout) :: alone
        end function
        integer(c_int) function c_store_info(store, rank, members, live) bind(c, name='millpond_store_info')
            import
            type(c_ptr), value :: store
            integer(c_int64_t), intent(inout) :: rank, members
            integer(c_int), intent(inout) :: live
        end function
        integer(c_int) function c_drain(store) bind(c, name='millpond_drain')
            import
            type(c_ptr), value :: store
        end function
        integer(c_int) function c_should_stop(store, answer) bind(c, name='millpond_should_stop')
            import
            type(c_ptr), value :: store
            integer(c_int), intent(inout) :: answer
        end function
        integer(c_int) function c_close(store) bind(c, name='millpond_close')
            import
            type(c_ptr), value :: store
        end function
        integer(c_int) function c_abandon(store) bind(c, name='millpond_abandon')
            import
            type(c_ptr), value :: store
        end function
        integer(c_int) function c_stream_open(store, name, options, stream) &
                bind(c, name='millpond_stream_open')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*), options(*)
            type(c_ptr), intent(inout) :: stream
        end function
        integer(c_int) function c_stream_options(stream, options) bind(c, name='millpond_stream_options')
            import
            type(c_ptr), value :: stream
            type(c_ptr), intent(inout) :: options
        end function
        integer(c_int) function c_streams(store, names, count) bind(c, name='millpond_streams')
            import
            type(c_ptr), value :: store
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_rewind(stream, step) bind(c, name='millpond_rewind')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), value :: step
        end function
        integer(c_int) function c_due(stream, answer) bind(c, name='millpond_due')
            import
            type(c_ptr), value :: stream
            integer(c_int), intent(inout) :: answer
        end function
        integer(c_int) function c_finish(stream) bind(c, name='millpond_finish')
            import
            type(c_ptr), value :: stream
        end function
        integer(c_int) function c_protect(stream, name, element, ndim, shape, start, count, halo, &
                address) bind(c, name='millpond_protect')
            import
            type(c_ptr), value :: stream, address
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int), value :: element, ndim
            integer(c_int64_t), intent(in), optional :: shape(*), start(*), halo(*)
            integer(c_int64_t), intent(in) :: count(*)
        end function
        integer(c_int) function c_protect_append(stream, name, element, row, cell, count) &
                bind(c, name='millpond_protect_append')
            import
            type(c_ptr), value :: stream, cell, count
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int), value :: element
            integer(c_int64_t), value :: row
        end function
        integer(c_int) function c_unprotect(stream, name) bind(c, name='millpond_unprotect')
            import
            type(c_ptr), value :: stream
            character(kind=c_char), intent(in) :: name(*)
        end function
        integer(c_int) function c_checkpoint(stream, step) bind(c, name='millpond_checkpoint')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), value :: step
        end function
        integer(c_int) function c_checkpoint_wait(stream, until, timeout) &
                bind(c, name='millpond_checkpoint_wait')
            import
            type(c_ptr), value :: stream
            integer(c_int), value :: until
            real(c_double), value :: timeout
        end function
        integer(c_int) function c_resume(stream, step) bind(c, name='millpond_resume')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), intent(inout) :: step
        end function
        integer(c_int) function c_resume_count(stream, name, count) bind(c, name='millpond_resume_count')
            import
            type(c_ptr), value :: stream
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_resume_step(stream, step) bind(c, name='millpond_resume_step')
            import
            type(c_ptr), value :: stream
            type(c_ptr), intent(inout) :: step
        end function
        integer(c_int) function c_write(stream, step, writer) bind(c, name='millpond_write')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), value :: step
            type(c_ptr), intent(inout) :: writer
        end function
        integer(c_int) function c_write_partial(stream, step, writer) bind(c, name='millpond_write_partial')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), value :: step
            type(c_ptr), intent(inout) :: writer
        end function
        integer(c_int) function c_sub(writer, name, count, ranks, options, sub) bind(c, name='millpond_sub')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*), options(*)
            integer(c_int64_t), value :: count
            integer(c_int64_t), intent(in), optional :: ranks(*)
            type(c_ptr), intent(inout) :: sub
        end function
        integer(c_int) function c_put_strided(writer, name, element, ndim, shape, start, count, strides, &
                address, options) bind(c, name='millpond_put_strided')
            import
            type(c_ptr), value :: writer, address
            character(kind=c_char), intent(in) :: name(*), options(*)
            integer(c_int), value :: element, ndim
            integer(c_int64_t), intent(in), optional :: shape(*), start(*)
            integer(c_int64_t), intent(in) :: count(*), strides(*)
        end function
        integer(c_int) function c_append(writer, name, element, ndim, count, address, options) &
                bind(c, name='millpond_append')
            import
            type(c_ptr), value :: writer, address
            character(kind=c_char), intent(in) :: name(*), options(*)
            integer(c_int), value :: element, ndim
            integer(c_int64_t), intent(in) :: count(*)
        end function
        integer(c_int) function c_reserve(writer, name, element, ndim, shape, start, count, options, &
                address) bind(c, name='millpond_reserve')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*), options(*)
            integer(c_int), value :: element, ndim
            integer(c_int64_t), intent(in), optional :: shape(*), start(*)
            integer(c_int64_t), intent(in) :: count(*)
            type(c_ptr), intent(inout) :: address
        end function
        integer(c_int) function c_put_protected(writer) bind(c, name='millpond_put_protected')
            import
            type(c_ptr), value :: writer
        end function
        integer(c_int) function c_set_attr_i64(writer, name, datum) bind(c, name='millpond_set_attr_i64')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: datum
        end function
        integer(c_int) function c_set_attr_f64(writer, name, datum) bind(c, name='millpond_set_attr_f64')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*)
            real(c_double), value :: datum
        end function
        integer(c_int) function c_set_attr_text(writer, name, datum) bind(c, name='millpond_set_attr_text')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*), datum(*)
        end function
        integer(c_int) function c_set_attr_json(writer, name, datum) bind(c, name='millpond_set_attr_json')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in) :: name(*), datum(*)
        end function
        integer(c_int) function c_commit(writer) bind(c, name='millpond_commit')
            import
            type(c_ptr), value :: writer
        end function
        integer(c_int) function c_abort(writer, reason) bind(c, name='millpond_abort')
            import
            type(c_ptr), value :: writer
            character(kind=c_char), intent(in), optional :: reason(*)
        end function
        integer(c_int) function c_wait(writer, until, timeout) bind(c, name='millpond_wait')
            import
            type(c_ptr), value :: writer
            integer(c_int), value :: until
            real(c_double), value :: timeout
        end function
        integer(c_int) function c_done(writer, done) bind(c, name='millpond_done')
            import
            type(c_ptr), value :: writer
            integer(c_int), intent(inout) :: done
        end function
        integer(c_int) function c_writer_close(writer) bind(c, name='millpond_writer_close')
            import
            type(c_ptr), value :: writer
        end function
        integer(c_int) function c_steps(stream, numbers, count) bind(c, name='millpond_steps')
            import
            type(c_ptr), value :: stream
            type(c_ptr), intent(inout) :: numbers
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_step_open(stream, number, step) bind(c, name='millpond_step_open')
            import
            type(c_ptr), value :: stream
            integer(c_int64_t), value :: number
            type(c_ptr), intent(inout) :: step
        end function
        integer(c_int) function c_latest(stream, step) bind(c, name='millpond_latest')
            import
            type(c_ptr), value :: stream
            type(c_ptr), intent(inout) :: step
        end function
        integer(c_int) function c_step_info(step, number, ranks) bind(c, name='millpond_step_info')
            import
            type(c_ptr), value :: step
            integer(c_int64_t), intent(inout) :: number, ranks
        end function
        integer(c_int) function c_missing_ranks(step, numbers, count) bind(c, name='millpond_missing_ranks')
            import
            type(c_ptr), value :: step
            type(c_ptr), intent(inout) :: numbers
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_missing_subs(step, names, count) bind(c, name='millpond_missing_subs')
            import
            type(c_ptr), value :: step
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_keys(step, names, count) bind(c, name='millpond_keys')
            import
            type(c_ptr), value :: step
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_variable(step, name, element, ndim) bind(c, name='millpond_variable')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int), intent(inout) :: element, ndim
        end function
        integer(c_int) function c_shape(step, name, ndim, shape) bind(c, name='millpond_shape')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int), value :: ndim
            integer(c_int64_t), intent(inout) :: shape(*)
        end function
        integer(c_int) function c_dims(step, name, names, count) bind(c, name='millpond_dims')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_of_rank(step, name, rank, ndim, start, count) &
                bind(c, name='millpond_of_rank')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: rank
            integer(c_int), value :: ndim
            integer(c_int64_t), intent(inout) :: start(*), count(*)
        end function
        integer(c_int) function c_read_strided(step, name, element, ndim, start, count, strides, &
                address) bind(c, name='millpond_read_strided')
            import
            type(c_ptr), value :: step, address
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int), value :: element, ndim
            integer(c_int64_t), intent(in), optional :: start(*)
            integer(c_int64_t), intent(in) :: count(*), strides(*)
        end function
        integer(c_int) function c_attr_keys(step, names, count) bind(c, name='millpond_attr_keys')
            import
            type(c_ptr), value :: step
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_attr_i64(step, name, datum) bind(c, name='millpond_attr_i64')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), intent(inout) :: datum
        end function
        integer(c_int) function c_attr_f64(step, name, datum) bind(c, name='millpond_attr_f64')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            real(c_double), intent(inout) :: datum
        end function
        integer(c_int) function c_attr_text(step, name, datum) bind(c, name='millpond_attr_text')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr), intent(inout) :: datum
        end function
        integer(c_int) function c_attr_json(step, name, datum) bind(c, name='millpond_attr_json')
            import
            type(c_ptr), value :: step
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr), intent(inout) :: datum
        end function
        integer(c_int) function c_step_close(step) bind(c, name='millpond_step_close')
            import
            type(c_ptr), value :: step
        end function
        integer(c_int) function c_follow(stream, options, follower) bind(c, name='millpond_follow')
            import
            type(c_ptr), value :: stream
            character(kind=c_char), intent(in) :: options(*)
            type(c_ptr), intent(inout) :: follower
        end function
        integer(c_int) function c_next(follower, step) bind(c, name='millpond_next')
            import
            type(c_ptr), value :: follower
            type(c_ptr), intent(inout) :: step
        end function
        integer(c_int) function c_follower_close(follower) bind(c, name='millpond_follower_close')
            import
            type(c_ptr), value :: follower
        end function
        integer(c_int) function c_unfollow(stream, name) bind(c, name='millpond_unfollow')
            import
            type(c_ptr), value :: stream
            character(kind=c_char), intent(in) :: name(*)
        end function
        integer(c_int) function c_transaction_begin(store, label, options, transaction) &
                bind(c, name='millpond_transaction_begin')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in), optional :: label(*)
            character(kind=c_char), intent(in) :: options(*)
            type(c_ptr), intent(inout) :: transaction
        end function
        integer(c_int) function c_transaction_write(transaction, stream, step, writer) &
                bind(c, name='millpond_transaction_write')
            import
            type(c_ptr), value :: transaction, stream
            integer(c_int64_t), value :: step
            type(c_ptr), intent(inout) :: writer
        end function
        integer(c_int) function c_claim(transaction, stream, options, step) bind(c, name='millpond_claim')
            import
            type(c_ptr), value :: transaction, stream
            character(kind=c_char), intent(in) :: options(*)
            type(c_ptr), intent(inout) :: step
        end function
        integer(c_int) function c_remove(transaction, step) bind(c, name='millpond_remove')
            import
            type(c_ptr), value :: transaction, step
        end function
        integer(c_int) function c_add_service(transaction, name, address) bind(c, name='millpond_add_service')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in) :: name(*), address(*)
        end function
        integer(c_int) function c_retire_service(transaction, name, address) &
                bind(c, name='millpond_retire_service')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in) :: name(*), address(*)
        end function
        integer(c_int) function c_add_server(transaction, id) bind(c, name='millpond_add_server')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in) :: id(*)
        end function
        integer(c_int) function c_retire_server(transaction, id) bind(c, name='millpond_retire_server')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in) :: id(*)
        end function
        integer(c_int) function c_transaction_commit(transaction) bind(c, name='millpond_transaction_commit')
            import
            type(c_ptr), value :: transaction
        end function
        integer(c_int) function c_transaction_abort(transaction, reason) &
                bind(c, name='millpond_transaction_abort')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in), optional :: reason(*)
        end function
        integer(c_int) function c_transaction_wait(transaction, until, timeout) &
                bind(c, name='millpond_transaction_wait')
            import
            type(c_ptr), value :: transaction
            integer(c_int), value :: until
            real(c_double), value :: timeout
        end function
        integer(c_int) function c_transaction_done(transaction, done) &
                bind(c, name='millpond_transaction_done')
            import
            type(c_ptr), value :: transaction
            integer(c_int), intent(inout) :: done
        end function
        integer(c_int) function c_transaction_close(transaction) bind(c, name='millpond_transaction_close')
            import
            type(c_ptr), value :: transaction
        end function
        integer(c_int) function c_table_open(store, name, options, table) bind(c, name='millpond_table_open')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*), options(*)
            type(c_ptr), intent(inout) :: table
        end function
        integer(c_int) function c_table_open_split(store, name, options, count, layout, splits, table) &
                bind(c, name='millpond_table_open_split')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*), options(*), layout(*)
            integer(c_int64_t), value :: count
            integer(c_int8_t), intent(in) :: splits(*)
            type(c_ptr), intent(inout) :: table
        end function
        integer(c_int) function c_transaction_table(transaction, table, transacted) &
                bind(c, name='millpond_transaction_table')
            import
            type(c_ptr), value :: transaction, table
            type(c_ptr), intent(inout) :: transacted
        end function
        integer(c_int) function c_table_close(table) bind(c, name='millpond_table_close')
            import
            type(c_ptr), value :: table
        end function
        integer(c_int) function c_tables(store, names, count) bind(c, name='millpond_tables')
            import
            type(c_ptr), value :: store
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_table_info(table, layout) bind(c, name='millpond_table_info')
            import
            type(c_ptr), value :: table
            type(c_ptr), intent(inout) :: layout
        end function
        integer(c_int) function c_table_put_with(table, layout, key, value, bytes, indexes, index_keys, &
                expect) bind(c, name='millpond_table_put_with')
            import
            type(c_ptr), value :: table, value
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
            integer(c_int64_t), value :: bytes, indexes
            type(c_index_key), intent(in) :: index_keys(*)
            type(c_bytes), intent(in), optional :: expect
        end function
        integer(c_int) function c_table_put_many(table, count, layout, keys, values, bytes, sizes, indexes, &
                index_keys) bind(c, name='millpond_table_put_many')
            import
            type(c_ptr), value :: table, values
            integer(c_int64_t), value :: count, bytes, indexes
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: keys(*)
            integer(c_int64_t), intent(in), optional :: sizes(*)
            type(c_index_key), intent(in) :: index_keys(*)
        end function
        integer(c_int) function c_table_delete(table, layout, key) bind(c, name='millpond_table_delete')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
        end function
        integer(c_int) function c_table_delete_many(table, count, layout, keys) &
                bind(c, name='millpond_table_delete_many')
            import
            type(c_ptr), value :: table
            integer(c_int64_t), value :: count
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: keys(*)
        end function
        integer(c_int) function c_table_get_many(table, count, layout, keys, values, room, sizes) &
                bind(c, name='millpond_table_get_many')
            import
            type(c_ptr), value :: table, values
            integer(c_int64_t), value :: count, room
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: keys(*)
            integer(c_int64_t), intent(inout) :: sizes(*)
        end function
        integer(c_int) function c_table_find(table, layout, key, record) bind(c, name='millpond_table_find')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_first(table, record) bind(c, name='millpond_table_first')
            import
            type(c_ptr), value :: table
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_last(table, record) bind(c, name='millpond_table_last')
            import
            type(c_ptr), value :: table
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_next(table, layout, key, record) bind(c, name='millpond_table_next')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_prev(table, layout, key, record) bind(c, name='millpond_table_prev')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_floor(table, layout, key, record) bind(c, name='millpond_table_floor')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: layout(*)
            integer(c_int8_t), intent(in) :: key(*)
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_table_scan(table, start_type, start, stop_type, stop, options, scan) &
                bind(c, name='millpond_table_scan')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: start_type(*), stop_type(*), options(*)
            integer(c_int8_t), intent(in), optional :: start(*), stop(*)
            type(c_ptr), intent(inout) :: scan
        end function
        integer(c_int) function c_scan_next(scan, record) bind(c, name='millpond_scan_next')
            import
            type(c_ptr), value :: scan
            type(c_ptr), intent(inout) :: record
        end function
        integer(c_int) function c_scan_close(scan) bind(c, name='millpond_scan_close')
            import
            type(c_ptr), value :: scan
        end function
        integer(c_int) function c_record_key(record, layout, key) bind(c, name='millpond_record_key')
            import
            type(c_ptr), value :: record, key
            character(kind=c_char), intent(in) :: layout(*)
        end function
        integer(c_int) function c_record_index_key(record, layout, key) &
                bind(c, name='millpond_record_index_key')
            import
            type(c_ptr), value :: record, key
            character(kind=c_char), intent(in) :: layout(*)
        end function
        integer(c_int) function c_record_value(record, value, room, bytes) &
                bind(c, name='millpond_record_value')
            import
            type(c_ptr), value :: record, value
            integer(c_int64_t), value :: room
            integer(c_int64_t), intent(inout) :: bytes
        end function
        integer(c_int) function c_record_close(record) bind(c, name='millpond_record_close')
            import
            type(c_ptr), value :: record
        end function
        integer(c_int) function c_table_add_index(table, index_name, layout, options) &
                bind(c, name='millpond_table_add_index')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*), layout(*), options(*)
        end function
        integer(c_int) function c_table_indexes(table, names, count) bind(c, name='millpond_table_indexes')
            import
            type(c_ptr), value :: table
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_index_info(table, index_name, layout, unique) &
                bind(c, name='millpond_index_info')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*)
            type(c_ptr), intent(inout) :: layout
            integer(c_int), intent(inout) :: unique
        end function
        integer(c_int) function c_index_add(table, index_name, layout, key, index_type, index_key) &
                bind(c, name='millpond_index_add')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*), layout(*), index_type(*)
            integer(c_int8_t), intent(in) :: key(*), index_key(*)
        end function
        integer(c_int) function c_index_add_many(table, index_name, count, layout, keys, index_type, &
                index_keys) bind(c, name='millpond_index_add_many')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*), layout(*), index_type(*)
            integer(c_int64_t), value :: count
            integer(c_int8_t), intent(in) :: keys(*), index_keys(*)
        end function
        integer(c_int) function c_index_scan(table, index_name, start_type, start, stop_type, stop, options, &
                scan) bind(c, name='millpond_index_scan')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*), start_type(*), stop_type(*), options(*)
            integer(c_int8_t), intent(in), optional :: start(*), stop(*)
            type(c_ptr), intent(inout) :: scan
        end function
        integer(c_int) function c_index_box(table, index_name, low_type, low, high_type, high, scan) &
                bind(c, name='millpond_index_box')
            import
            type(c_ptr), value :: table
            character(kind=c_char), intent(in) :: index_name(*), low_type(*), high_type(*)
            integer(c_int8_t), intent(in) :: low(*), high(*)
            type(c_ptr), intent(inout) :: scan
        end function
        integer(c_int) function c_table_stats(table, stats, ranges) bind(c, name='millpond_table_stats')
            import
            type(c_ptr), value :: table
            type(c_ptr), intent(inout) :: stats
            integer(c_int64_t), intent(inout) :: ranges
        end function
        integer(c_int) function c_stats_range(stats, number, server, count, lowest, highest) &
                bind(c, name='millpond_stats_range')
            import
            type(c_ptr), value :: stats
            integer(c_int64_t), value :: number
            type(c_ptr), intent(inout) :: server
            integer(c_int64_t), intent(inout) :: count
            type(c_ptr), intent(inout) :: lowest, highest
        end function
        integer(c_int) function c_stats_close(stats) bind(c, name='millpond_stats_close')
            import
            type(c_ptr), value :: stats
        end function
        integer(c_int) function c_file_open(store, name, mode, options, file) &
                bind(c, name='millpond_file_open')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*), mode(*), options(*)
            type(c_ptr), intent(inout) :: file
        end function
        integer(c_int) function c_transaction_file(transaction, name, file) &
                bind(c, name='millpond_transaction_file')
            import
            type(c_ptr), value :: transaction
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr), intent(inout) :: file
        end function
        integer(c_int) function c_file_pwrite(file, address, bytes, offset) &
                bind(c, name='millpond_file_pwrite')
            import
            type(c_ptr), value :: file, address
            integer(c_int64_t), value :: bytes, offset
        end function
        integer(c_int) function c_file_append(file, address, bytes) bind(c, name='millpond_file_append')
            import
            type(c_ptr), value :: file, address
            integer(c_int64_t), value :: bytes
        end function
        integer(c_int) function c_file_pread(file, address, bytes, offset, count) &
                bind(c, name='millpond_file_pread')
            import
            type(c_ptr), value :: file, address
            integer(c_int64_t), value :: bytes, offset
            integer(c_int64_t), intent(inout), optional :: count
        end function
        integer(c_int) function c_file_truncate(file, bytes) bind(c, name='millpond_file_truncate')
            import
            type(c_ptr), value :: file
            integer(c_int64_t), value :: bytes
        end function
        integer(c_int) function c_file_size(file, bytes) bind(c, name='millpond_file_size')
            import
            type(c_ptr), value :: file
            integer(c_int64_t), intent(inout) :: bytes
        end function
        integer(c_int) function c_file_sync(file) bind(c, name='millpond_file_sync')
            import
            type(c_ptr), value :: file
        end function
        integer(c_int) function c_file_close(file) bind(c, name='millpond_file_close')
            import
            type(c_ptr), value :: file
        end function
        integer(c_int) function c_file_abandon(file) bind(c, name='millpond_file_abandon')
            import
            type(c_ptr), value :: file
        end function
        integer(c_int) function c_file_info(store, name, bytes, permissions, modified, buffered, writing) &
                bind(c, name='millpond_file_info')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), intent(inout) :: bytes
            integer(c_int), intent(inout) :: permissions, buffered, writing
            real(c_double), intent(inout) :: modified
        end function
        integer(c_int) function c_files(store, folder, names, count) bind(c, name='millpond_files')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: folder(*)
            type(c_ptr), intent(inout) :: names
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_rename_file(store, from, to) bind(c, name='millpond_rename_file')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: from(*), to(*)
        end function
        integer(c_int) function c_remove_file(store, name) bind(c, name='millpond_remove_file')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*)
        end function
        integer(c_int) function c_service_open(store, name, address, service) &
                bind(c, name='millpond_service_open')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*), address(*)
            type(c_ptr), intent(inout) :: service
        end function
        integer(c_int) function c_service_ready(service) bind(c, name='millpond_service_ready')
            import
            type(c_ptr), value :: service
        end function
        integer(c_int) function c_service_retiring(service, retiring) &
                bind(c, name='millpond_service_retiring')
            import
            type(c_ptr), value :: service
            integer(c_int), intent(inout) :: retiring
        end function
        integer(c_int) function c_service_emptied(service) bind(c, name='millpond_service_emptied')
            import
            type(c_ptr), value :: service
        end function
        integer(c_int) function c_service_wait_stop(service, timeout, stop) &
                bind(c, name='millpond_service_wait_stop')
            import
            type(c_ptr), value :: service
            real(c_double), value :: timeout
            integer(c_int), intent(inout) :: stop
        end function
        integer(c_int) function c_service_close(service) bind(c, name='millpond_service_close')
            import
            type(c_ptr), value :: service
        end function
        integer(c_int) function c_lookup(store, name, addresses, count) bind(c, name='millpond_lookup')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr), intent(inout) :: addresses
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_servers(store, state, ids, count) bind(c, name='millpond_servers')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in), optional :: state(*)
            type(c_ptr), intent(inout) :: ids
            integer(c_int64_t), intent(inout) :: count
        end function
        integer(c_int) function c_server_info(store, id, pid, node) bind(c, name='millpond_server_info')
            import
            type(c_ptr), value :: store
            character(kind=c_char), intent(in) :: id(*)
            integer(c_int64_t), intent(inout) :: pid
            type(c_ptr), intent(inout) :: node
        end function
        integer(c_int) function c_nonce(nonce) bind(c, name='millpond_nonce')
            import
            integer(c_int64_t), intent(inout) :: nonce
        end function
        integer(c_int) function c_open_nonce(path, nonce, rank, members, options, store) &
                bind(c, name='millpond_open_nonce')
            import
            character(kind=c_char), intent(in) :: path(*), options(*)
            integer(c_int64_t), value :: nonce, rank, members
            type(c_ptr), intent(inout) :: store
        end function
        integer(c_int) function c_fail(status, message) bind(c, name='millpond_fail')
            import
            integer(c_int), value :: status
            character(kind=c_char), intent(in) :: message(*)
        end function
    end interface

    interface
        pure integer(c_size_t) function strlen(text) bind(c, name='strlen')
            import
            type(c_ptr), value :: text
        end function
        subroutine release(block) bind(c, name='free')
            import
            type(c_ptr), value :: block
        end subroutine
    end interface
end module
