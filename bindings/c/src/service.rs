//! The resources that transactions add and retire: services, and servers.

use std::{
    ffi::{c_char, c_int},
    ptr,
};

use millpond::Service;
use millpond_model::{error, names};

use crate::{
    args::{self, Out, Text, given},
    status::guard,
    store::StoreHandle,
    write::time_limit,
};

#[unsafe(no_mangle)]
extern "C" fn millpond_service_open(
    store: Option<&StoreHandle>,
    name: Text,
    address: Text,
    service: Out<*mut Service>,
) -> c_int {
    guard(|| {
        let (out, store) = (service.cleared("service")?, &given(store, "store")?.store);
        out.set_handle(store.service(name.get("name")?, address.get("address")?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_service_ready(service: Option<&Service>) -> c_int {
    guard(|| given(service, "service")?.ready())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_service_retiring(service: Option<&Service>, retiring: Out<c_int>) -> c_int {
    guard(|| {
        retiring.required("retiring")?.set(given(service, "service")?.retiring()?.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_service_emptied(service: Option<&Service>) -> c_int {
    guard(|| given(service, "service")?.emptied())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_service_wait_stop(service: Option<&Service>, timeout: f64, stop: Out<c_int>) -> c_int {
    guard(|| {
        stop.required("stop")?.set(given(service, "service")?.wait_stop(time_limit(timeout)?)?.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_service_close(service: Option<Box<Service>>) -> c_int {
    guard(|| service.map_or(Ok(()), |service| service.close()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_lookup(
    store: Option<&StoreHandle>,
    name: Text,
    addresses: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(addresses, count, || given(store, "store")?.store.lookup(name.get("name")?)))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_servers(
    store: Option<&StoreHandle>,
    state: Text,
    ids: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| {
        args::give_names(ids, count, || {
            let mut servers = given(store, "store")?.store.servers()?;
            servers.retain(|server| state.bytes().is_none_or(|state| state == server.state.as_bytes()));
            Ok(servers.into_iter().map(|server| server.id).collect())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_server_info(
    store: Option<&StoreHandle>,
    id: Text,
    pid: Out<i64>,
    node: Out<*mut c_char>,
) -> c_int {
    guard(|| {
        node.set(ptr::null_mut());
        let (store, id) = (&given(store, "store")?.store, id.get("id")?);
        let server = store.servers()?.into_iter().find(|server| server.id == id).ok_or_else(|| {
            error!(NotFound, "{} has no server with the id {:?}", store.path().display(), names::shorten(id))
        })?;
        pid.set(server.pid.into());
        if node.is_wanted() {
            node.set(args::allocate_text(&server.node)?);
        }
        Ok(())
    })
}
