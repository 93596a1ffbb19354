use crate::api::capacity_buffer::CapacityBuffer;
use crate::cluster::Indexed;

impl Indexed for CapacityBuffer {
    type State = ();
}
