/* Calls that would reach only the singleton, and so would give wrong results in silence. Those among the collectives
 * and MPI-IO are refused beside their families. */
#include "layer.h"

#define ONE_SIDED(symbol) REFUSE(symbol, "one-sided communication")
ONE_SIDED(MPI_Put); ONE_SIDED(MPI_Put_c); ONE_SIDED(MPI_Get); ONE_SIDED(MPI_Get_c); ONE_SIDED(MPI_Accumulate);
ONE_SIDED(MPI_Accumulate_c); ONE_SIDED(MPI_Get_accumulate); ONE_SIDED(MPI_Get_accumulate_c); ONE_SIDED(MPI_Rput);
ONE_SIDED(MPI_Rput_c); ONE_SIDED(MPI_Rget); ONE_SIDED(MPI_Rget_c); ONE_SIDED(MPI_Raccumulate);
ONE_SIDED(MPI_Raccumulate_c); ONE_SIDED(MPI_Rget_accumulate); ONE_SIDED(MPI_Rget_accumulate_c);
ONE_SIDED(MPI_Win_create); ONE_SIDED(MPI_Win_create_c); ONE_SIDED(MPI_Win_allocate); ONE_SIDED(MPI_Win_allocate_c);
ONE_SIDED(MPI_Win_allocate_shared); ONE_SIDED(MPI_Win_allocate_shared_c); ONE_SIDED(MPI_Win_shared_query);
ONE_SIDED(MPI_Win_shared_query_c); ONE_SIDED(MPI_Compare_and_swap); ONE_SIDED(MPI_Fetch_and_op);
ONE_SIDED(MPI_Win_create_dynamic); ONE_SIDED(MPI_Win_attach); ONE_SIDED(MPI_Win_detach); ONE_SIDED(MPI_Win_free);
ONE_SIDED(MPI_Win_fence); ONE_SIDED(MPI_Win_start); ONE_SIDED(MPI_Win_complete); ONE_SIDED(MPI_Win_post);
ONE_SIDED(MPI_Win_wait); ONE_SIDED(MPI_Win_test); ONE_SIDED(MPI_Win_lock); ONE_SIDED(MPI_Win_lock_all);
ONE_SIDED(MPI_Win_unlock); ONE_SIDED(MPI_Win_unlock_all); ONE_SIDED(MPI_Win_flush); ONE_SIDED(MPI_Win_flush_all);
ONE_SIDED(MPI_Win_flush_local); ONE_SIDED(MPI_Win_flush_local_all); ONE_SIDED(MPI_Win_sync);
ONE_SIDED(MPI_Win_get_group); ONE_SIDED(MPI_Win_get_attr); ONE_SIDED(MPI_Win_set_attr); ONE_SIDED(MPI_Win_delete_attr);
ONE_SIDED(MPI_Win_get_info); ONE_SIDED(MPI_Win_set_info); ONE_SIDED(MPI_Win_get_name); ONE_SIDED(MPI_Win_set_name);
ONE_SIDED(MPI_Win_get_errhandler); ONE_SIDED(MPI_Win_set_errhandler); ONE_SIDED(MPI_Win_call_errhandler);

#define DYNAMIC(symbol) REFUSE(symbol, "starting or joining other processes")
DYNAMIC(MPI_Comm_spawn); DYNAMIC(MPI_Comm_spawn_multiple); DYNAMIC(MPI_Comm_accept); DYNAMIC(MPI_Comm_connect);
DYNAMIC(MPI_Comm_join); DYNAMIC(MPI_Open_port); DYNAMIC(MPI_Close_port); DYNAMIC(MPI_Publish_name);
DYNAMIC(MPI_Unpublish_name); DYNAMIC(MPI_Lookup_name);

#define SESSION(symbol) REFUSE(symbol, "a session")
SESSION(MPI_Session_init); SESSION(MPI_Session_finalize); SESSION(MPI_Session_get_num_psets);
SESSION(MPI_Session_get_nth_pset); SESSION(MPI_Session_get_pset_info); SESSION(MPI_Session_get_info);
SESSION(MPI_Session_set_info); SESSION(MPI_Session_get_errhandler); SESSION(MPI_Session_set_errhandler);
SESSION(MPI_Session_call_errhandler); SESSION(MPI_Session_flush_buffer); SESSION(MPI_Session_iflush_buffer);
SESSION(MPI_Session_attach_buffer); SESSION(MPI_Session_attach_buffer_c); SESSION(MPI_Session_detach_buffer);
SESSION(MPI_Session_detach_buffer_c); SESSION(MPI_Group_from_session_pset); SESSION(MPI_Comm_create_from_group);
SESSION(MPI_Intercomm_create_from_groups);

#define PARTITIONED(symbol) REFUSE(symbol, "partitioned communication")
PARTITIONED(MPI_Psend_init); PARTITIONED(MPI_Precv_init); PARTITIONED(MPI_Pready); PARTITIONED(MPI_Pready_list);
PARTITIONED(MPI_Pready_range); PARTITIONED(MPI_Parrived);

#define GENERALIZED(symbol) REFUSE(symbol, "a generalized request")
GENERALIZED(MPI_Grequest_start); GENERALIZED(MPI_Grequest_complete); GENERALIZED(MPIX_Grequest_start);
GENERALIZED(MPIX_Grequest_class_allocate); GENERALIZED(MPIX_Async_start); GENERALIZED(MPIX_Async_spawn);
GENERALIZED(MPIX_Request_is_complete);

#define FAULTS(symbol) REFUSE(symbol, "the MPI's own fault tolerance")
FAULTS(MPIX_Comm_agree); FAULTS(MPIX_Comm_iagree); FAULTS(MPIX_Comm_revoke); FAULTS(MPIX_Comm_is_revoked);
FAULTS(MPIX_Comm_shrink); FAULTS(MPIX_Comm_failure_ack); FAULTS(MPIX_Comm_failure_get_acked);
FAULTS(MPIX_Comm_ack_failed); FAULTS(MPIX_Comm_get_failed); FAULTS(OMPI_Comm_failure_inject);

#define STREAM(symbol) REFUSE(symbol, "an MPICH stream")
STREAM(MPIX_Stream_create); STREAM(MPIX_Stream_free); STREAM(MPIX_Stream_progress); STREAM(MPIX_Stream_comm_create);
STREAM(MPIX_Stream_comm_create_multiplex); STREAM(MPIX_Comm_get_stream); STREAM(MPIX_Start_progress_thread);
STREAM(MPIX_Stop_progress_thread); STREAM(MPIX_Wait_enqueue); STREAM(MPIX_Waitall_enqueue); STREAM(MPIX_Stream_send);
STREAM(MPIX_Stream_send_c); STREAM(MPIX_Stream_isend); STREAM(MPIX_Stream_isend_c); STREAM(MPIX_Stream_recv);
STREAM(MPIX_Stream_recv_c); STREAM(MPIX_Stream_irecv); STREAM(MPIX_Stream_irecv_c); STREAM(MPIX_Send_enqueue);
STREAM(MPIX_Send_enqueue_c); STREAM(MPIX_Isend_enqueue); STREAM(MPIX_Isend_enqueue_c); STREAM(MPIX_Recv_enqueue);
STREAM(MPIX_Recv_enqueue_c); STREAM(MPIX_Irecv_enqueue); STREAM(MPIX_Irecv_enqueue_c);

#define THREADS(symbol) REFUSE(symbol, "a communicator of threads")
THREADS(MPIX_Threadcomm_init); THREADS(MPIX_Threadcomm_start); THREADS(MPIX_Threadcomm_finish);
THREADS(MPIX_Threadcomm_free); THREADS(MPIX_Comm_test_threadcomm);
