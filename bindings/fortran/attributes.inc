! A step's attributes.
module millpond_m_attributes
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_set_attr, millpond_set_attr_json, millpond_attr_keys, millpond_attr, &
              millpond_attr_text, millpond_attr_json

contains

    subroutine millpond_set_attr(writer, name, value, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        class(*), intent(in) :: value
        integer, intent(out), optional :: status
        integer(int64) :: number
        integer :: code
        code = MILLPOND_OK
        select type (value)
        type is (real(real32)); code = c_set_attr_f64(writer%handle, c_text(name), real(value, real64))
        type is (real(real64)); code = c_set_attr_f64(writer%handle, c_text(name), value)
        type is (character(*)); code = c_set_attr_text(writer%handle, c_text(name), c_text(value))
        type is (logical)
            code = c_set_attr_json(writer%handle, c_text(name), c_text(merge('true ', 'false', value)))
        class default
            call take_integer(value, 'value', number, code)
            if (code == MILLPOND_OK) then
                code = c_set_attr_i64(writer%handle, c_text(name), number)
            else
                code = c_fail(code, c_text('an attribute is an integer, a real, a default logical or text'))
            end if
        end select
        call settle(code, status)
    end subroutine

    subroutine millpond_set_attr_json(writer, name, value, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name, value
        integer, intent(out), optional :: status
        call settle(c_set_attr_json(writer%handle, c_text(name), c_text(value)), status)
    end subroutine

    subroutine millpond_attr_keys(step, names, status)
        type(millpond_step), intent(in) :: step
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_attr_keys(step%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_attr(step, name, value, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        class(*), intent(inout) :: value
        integer, intent(out), optional :: status
        character(:), allocatable :: json
        integer(int64) :: number
        real(real64) :: wide
        integer :: code
        select type (value)
        type is (real(real64))
            code = c_attr_f64(step%handle, c_text(name), wide)
            if (code == MILLPOND_OK) value = wide
        type is (real(real32))
            code = c_attr_f64(step%handle, c_text(name), wide)
            if (code == MILLPOND_OK) value = real(wide, real32)
        type is (logical)
            call millpond_attr_json(step, name, json, code)
            if (json /= 'true' .and. json /= 'false') &
                call refuse(code, 'the attribute "'//trim(name)//'" is not a logical')
            if (code == MILLPOND_OK) value = json == 'true'
        type is (character(*))
            code = c_fail(MILLPOND_ERR_INVALID, c_text('text is read with millpond_attr_text'))
        class default
            code = c_attr_i64(step%handle, c_text(name), number)
            if (code == MILLPOND_OK) call give_integer(number, trim(name), value, code)
        end select
        call settle(code, status)
    end subroutine

    subroutine millpond_attr_text(step, name, value, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        character(:), allocatable, intent(out) :: value
        integer, intent(out), optional :: status
        type(c_ptr) :: text
        call settle(c_attr_text(step%handle, c_text(name), text), status)
        call adopt_text(text, value)
    end subroutine

    subroutine millpond_attr_json(step, name, value, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        character(:), allocatable, intent(out) :: value
        integer, intent(out), optional :: status
        type(c_ptr) :: text
        call settle(c_attr_json(step%handle, c_text(name), text), status)
        call adopt_text(text, value)
    end subroutine
end module
