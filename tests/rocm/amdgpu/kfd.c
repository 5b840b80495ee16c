/* The ioctls of /dev/kfd, which serves all cards. */
#include "amdgpu.h"
#include <stdio.h>
#include <sys/ioctl.h>

/* The KFD's handle to a buffer. It is mapped at one address, on any of the cards. */
static struct allocation { struct buffer *buffer; uint64_t start; int rights; bool mapped[CARDS]; } *allocations;
static uint32_t allocation_count = 1;

static int card_of_id(uint32_t gpu_id) {
  if (gpu_id - FIRST_GPU_ID >= card_count()) not_implemented("an ioctl for a card that is not there");
  return gpu_id - FIRST_GPU_ID;
}

static struct allocation *allocation_of(uint64_t handle) {
  uint32_t index = handle;
  return index && index < allocation_count && allocations[index].buffer ? &allocations[index] : NULL;
}

static uint64_t add_allocation(uint32_t gpu_id, struct allocation wanted) {
  uint32_t index = 1;
  while (allocation_of(index)) index++;
  if (index == allocation_count) allocations = realloc(allocations, ++allocation_count * sizeof *allocations);
  allocations[index] = wanted;
  return (uint64_t)gpu_id << 32 | index;
}

static int allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *wanted) {
  int card = wanted->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM ? card_of_id(wanted->gpu_id) : ON_HOST;
  char *borrowed = wanted->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR ? (char *)wanted->mmap_offset : NULL;
  if (!wanted->size) return EINVAL;
  struct buffer *buffer = new_buffer(card, wanted->size, borrowed);
  if (!buffer) return ENOMEM;
  int rights = wanted->flags & KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE ? READABLE | WRITABLE : READABLE;
  wanted->handle = add_allocation(wanted->gpu_id, (struct allocation){buffer, wanted->va_addr, rights});
  wanted->mmap_offset = mmap_offset(buffer);
  return 0;
}

static int free_allocation(struct kfd_ioctl_free_memory_of_gpu_args *wanted) {
  struct allocation *allocation = allocation_of(wanted->handle);
  if (!allocation) return EINVAL;
  for (int card = 0; card < CARDS; card++)
    if (allocation->mapped[card]) unmap_pages(card, allocation->buffer, allocation->start);
  release_buffer(allocation->buffer);
  allocation->buffer = NULL;
  return 0;
}

/* Unmapping takes the same arguments. */
static int set_mapped(struct kfd_ioctl_map_memory_to_gpu_args *wanted, bool mapped) {
  struct allocation *allocation = allocation_of(wanted->handle);
  if (!allocation || !allocation->start) return EINVAL;
  for (; wanted->n_success < wanted->n_devices; wanted->n_success++) {
    int card = card_of_id(((uint32_t *)wanted->device_ids_array_ptr)[wanted->n_success]);
    struct buffer *buffer = allocation->buffer;
    if (allocation->mapped[card] == mapped) continue;
    int error = mapped ? map_pages(card, buffer, allocation->start, buffer->size, 0, allocation->rights, false)
                       : unmap_pages(card, buffer, allocation->start);
    if (error) return error;
    allocation->mapped[card] = mapped;
  }
  return 0;
}

static int export_dmabuf(struct kfd_ioctl_export_dmabuf_args *wanted) {
  struct allocation *allocation = allocation_of(wanted->handle);
  if (!allocation) return EINVAL;
  return (int)(wanted->dmabuf_fd = export_buffer(allocation->buffer)) < 0 ? errno : 0;
}

static int describe_dmabuf(struct kfd_ioctl_get_dmabuf_info_args *answer) {
  struct buffer *buffer = import_buffer(answer->dmabuf_fd);
  if (!buffer) return EINVAL;
  answer->size = buffer->size, answer->gpu_id = FIRST_GPU_ID + buffer->card, answer->metadata_size = 0;
  answer->flags = KFD_IOC_ALLOC_MEM_FLAGS_VRAM | KFD_IOC_ALLOC_MEM_FLAGS_PUBLIC;
  return release_buffer(buffer), 0;
}

static int import_dmabuf(struct kfd_ioctl_import_dmabuf_args *wanted) {
  struct buffer *buffer = import_buffer(wanted->dmabuf_fd);
  if (!buffer) return EINVAL;
  wanted->handle = add_allocation(wanted->gpu_id, (struct allocation){buffer, wanted->va_addr, READABLE | WRITABLE});
  return 0;
}

static int list_apertures(struct kfd_ioctl_get_process_apertures_new_args *answer) {
  struct kfd_process_device_apertures *apertures = (void *)answer->kfd_process_device_apertures_ptr;
  for (int card = 0; card < LESSER(card_count(), answer->num_of_nodes); card++)
    apertures[card] = (struct kfd_process_device_apertures){
        .lds_base = 1ull << 48, .lds_limit = (1ull << 48) + UINT32_MAX, .scratch_base = 2ull << 48,
        .scratch_limit = (2ull << 48) + UINT32_MAX, .gpuvm_base = 1 << 16, .gpuvm_limit = (1ull << 47) - 1,
        .gpu_id = FIRST_GPU_ID + card};
  answer->num_of_nodes = card_count();
  return 0;
}

static int read_clocks(struct kfd_ioctl_get_clock_counters_args *answer) {
  answer->cpu_clock_counter = answer->system_clock_counter = nanoseconds();
  answer->gpu_clock_counter = CARD_CLOCK, answer->system_clock_freq = 1000000000;
  return 0;
}

#define ON(name) case _IOC_NR(AMDKFD_IOC_##name)
#define AS(name) ((struct kfd_ioctl_##name##_args *)argument)

int kfd_ioctl(unsigned number, void *argument) {
  switch (number) {
  ON(GET_VERSION): return *AS(get_version) = (struct kfd_ioctl_get_version_args){1, 15}, 0;
  ON(GET_PROCESS_APERTURES_NEW): return list_apertures(argument);
  ON(GET_CLOCK_COUNTERS): return read_clocks(argument);
  ON(SET_XNACK_MODE): return AS(set_xnack_mode)->xnack_enabled > 0 ? EPERM : (AS(set_xnack_mode)->xnack_enabled = 0);
  ON(AVAILABLE_MEMORY): return AS(get_available_memory)->available = available_on(card_of_id(AS(get_available_memory)->gpu_id)), 0;
  ON(ALLOC_MEMORY_OF_GPU): return allocate(argument);
  ON(FREE_MEMORY_OF_GPU): return free_allocation(argument);
  ON(MAP_MEMORY_TO_GPU): return set_mapped(argument, true);
  ON(UNMAP_MEMORY_FROM_GPU): return set_mapped(argument, false);
  ON(EXPORT_DMABUF): return export_dmabuf(argument);
  ON(GET_DMABUF_INFO): return describe_dmabuf(argument);
  ON(IMPORT_DMABUF): return import_dmabuf(argument);
  ON(CREATE_QUEUE): return create_queue(card_of_id(AS(create_queue)->gpu_id), argument);
  ON(DESTROY_QUEUE): return destroy_queue(AS(destroy_queue)->queue_id);
  ON(CREATE_EVENT): return create_event(argument);
  ON(DESTROY_EVENT): return destroy_event(AS(destroy_event)->event_id);
  ON(SET_EVENT): return set_event(AS(set_event)->event_id), 0;
  ON(RESET_EVENT): return reset_event(AS(reset_event)->event_id);
  ON(WAIT_EVENTS): return wait_for_events(argument);
  /* These set up hardware that only machine code would notice. */
  ON(ACQUIRE_VM): ON(SET_MEMORY_POLICY): ON(SET_SCRATCH_BACKING_VA): ON(SET_TRAP_HANDLER):
  ON(UPDATE_QUEUE): ON(SET_CU_MASK): ON(RUNTIME_ENABLE): ON(GET_TILE_CONFIG): return 0;
  /* As a kernel that was built without them. */
  ON(SVM): ON(DBG_TRAP): return EPERM;
  }
  char what[64];
  sprintf(what, "the KFD's ioctl %#x", number);
  not_implemented(what);
}
